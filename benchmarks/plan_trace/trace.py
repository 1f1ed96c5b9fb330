"""One rank of a run at full size: prepared, built and updated by the product's own code, on fake tensors."""

import contextlib
import dataclasses
import gc
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig

from benchmarks.plan_trace import cuda_kernels, fake_graphs, rollouts
from benchmarks.plan_trace.fake_tensors import FakeGPU
from benchmarks.random_model import write_random_model
from qlora_dist.checkpoint.folder import RunFolder
from qlora_dist.config.settings import Settings
from qlora_dist.data.cache import IGNORE_LABEL
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.distributed.speeds import MeasuredSpeeds
from qlora_dist.memory.estimate import MemoryEstimate
from qlora_dist.memory.options import ParallelSetup
from qlora_dist.memory.planner import MemoryPlan
from qlora_dist.models.quant_formats import BLOCK_SIZE, double_quantize_scales
from qlora_dist.models.skeleton import build_empty_model
from qlora_dist.runtime.device import claim_device
from qlora_dist.runtime.launch import StopListener
from qlora_dist.training.factory import build_trainer
from qlora_dist.training.prepare import prepare_run
from qlora_dist.training.remote_dir import RemoteDir
from qlora_dist.training.session import Session
from qlora_dist.training.trainer import Trainer
from tests.gpu import emulator

T = TypeVar("T")
GIB = 2**30
OWN_ADAPTER = "an adapter on its base"
_HOST_FOR_A_GPU = 192 * GIB
_TOLERANCE = 0.1
_LEFT_BY_SAMPLING = 2**20
_LISTED_TENSORS = 20
# Past the tokenizer's special tokens, and inside every vocabulary.
_TOKENS = (300, 2000)


@dataclass(frozen=True)
class Case:
    shape: str
    gpus: int = 1
    gib: float = 80
    gpu: emulator.GPU = emulator.H100
    examples: int = 16
    """In an update."""
    shared: int = 0
    """Tokens that all examples start with."""
    own: int = 2048
    supervises_shared: bool = False
    blocks: int | None = None
    speeds: MeasuredSpeeds = MeasuredSpeeds(650e12)  # noqa: RUF009
    flags: dict[str, object] = field(default_factory=dict)
    generations: int = 0
    """If given, the run is GRPO's: `examples` prompts of `shared` tokens, each with so many completions of `own`."""
    teacher: str | None = None
    """If given, the run is distill's: `examples` prompts of `shared` tokens, each with an answer of `own`.

    It is a shape, or `OWN_ADAPTER`.
    """

    @property
    def samples(self) -> bool:
        return bool(self.generations or (self.teacher and self.flags.get("lmbda") != 0))


@dataclass(frozen=True)
class Phase:
    """Sampling or training in an update: its estimate, and its peak in the trace."""

    name: str
    estimate: MemoryEstimate
    peak_bytes: int
    at_peak: dict[str, int]

    @property
    def planned_bytes(self) -> int:
        """Without the runtime's allowance, which no trace can see."""
        return self.estimate.total - self.estimate.parts["runtime"]

    @property
    def error(self) -> float:
        return self.planned_bytes / self.peak_bytes - 1

    def explain(self) -> str:
        """List the plan's parts and the trace's largest tensors."""
        largest = sorted(self.at_peak.items(), key=lambda item: -item[1])[:_LISTED_TENSORS]
        rows = [
            *((f"plan of {self.name}: {name}", size) for name, size in self.estimate.parts.items()),
            *largest,
        ]
        return "\n".join(f"{size / GIB:8.2f} GiB  {name}" for name, size in rows if size)


@dataclass(frozen=True)
class Trace:
    setup: ParallelSetup
    plan: MemoryPlan
    memory: int
    peak_bytes: int
    at_peak: dict[str, int]
    phases: tuple[Phase, ...] = ()
    """If the run samples: sampling and training, in the second update."""
    left_by_sampling: int = 0
    """The bytes that sampling had added and not freed when training began."""

    @property
    def whole(self) -> Phase:
        return Phase("the peak", self.plan.peak, self.peak_bytes, self.at_peak)

    @property
    def planned_bytes(self) -> int:
        return self.whole.planned_bytes

    @property
    def error(self) -> float:
        return self.planned_bytes / self.peak_bytes - 1

    def find_fault(self) -> str | None:
        """Say how the plan fails this trace, if it does."""
        if self.plan.fits and self.peak_bytes + self.plan.estimate.parts["runtime"] > self.memory:
            return "the plan says that it fits, and it doesn't"
        if self.left_by_sampling > _LEFT_BY_SAMPLING:
            return f"sampling leaves {self.left_by_sampling / GIB:.2f} GiB behind"
        off = next((it for it in (self.whole, *self.phases) if abs(it.error) > _TOLERANCE), None)
        return off and f"the plan of {off.name} is off by {off.error:+.1%}"

    def explain(self) -> str:
        return "\n".join(it.explain() for it in self.phases or [self.whole])


class _FirstRank(Ranks):
    """Its peers are absent, and taken to say what it says."""

    def gather(self, value: T) -> list[T]:
        return [value] * self.world_size

    def broadcast(self, value: T, source: int = 0) -> T:
        return value


def trace(case: Case) -> Trace:
    """Load the model and take two updates, the second with the optimizer's state in place."""
    with fake_trainer(case) as (trainer, gpu):
        if case.samples:
            return _trace_phases(trainer, gpu)
        trainer.train_step()
        trainer.train_step()
    step = trainer.run.engine.step
    return Trace(step.setup, step.memory_plan, step.memory, gpu.peak_bytes, gpu.at_peak)


def _trace_phases(trainer: Trainer, gpu: FakeGPU) -> Trace:
    """Python's collector is off, since a run can't count on it to free the replica in time."""
    step, open_round = trainer.run.engine.step, trainer.engine.sampling
    plan = step.memory_plan
    assert plan.sampling
    gc.collect()
    gc.disable()
    trainer.train_step()
    before, sampled = gpu.live_bytes, []

    @contextlib.contextmanager
    def sampling(*args: Any) -> Iterator[object]:
        gpu.start_phase("sampling")
        with open_round(*args) as complete:
            yield complete
        sampled.append(gpu.end_phase("sampling"))

    def forward_backward(*args: Any, train: Any = trainer.engine.forward_backward, **options: Any) -> object:
        sampled.append(gpu.live_bytes - before)
        gpu.start_phase("training")
        return train(*args, **options)

    with mock.patch.multiple(trainer.engine, sampling=sampling, forward_backward=forward_backward):
        trainer.train_step()
    peak, left = sampled
    phases = (
        Phase("sampling", plan.sampling.estimate, peak, gpu.at_phase_peak["sampling"]),
        Phase("training", plan.estimate, gpu.end_phase("training"), gpu.at_phase_peak["training"]),
    )
    return Trace(step.setup, plan, step.memory, gpu.peak_bytes, gpu.at_peak, phases, left)


@contextlib.contextmanager
def fake_trainer(case: Case, gpu: FakeGPU | None = None) -> Iterator[tuple[Trainer, FakeGPU]]:
    """Build the case's trainer. It uses up the process, which must have the emulator installed."""
    logging.disable(logging.WARNING)
    _stand_in(case)
    ranks = _join(case)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = _write_inputs(case, folder)
        run_folder = RunFolder(folder / "run", ranks, [0] * case.gpus)
        session = Session(ranks, run_folder, StopListener(), RemoteDir(settings, run_folder))
        session.folder.path.mkdir()
        run = prepare_run(settings, session)
        cuda_kernels.install()
        with gpu or FakeGPU() as gpu:
            decoding = run.engine.decoding
            trainer = build_trainer(run, session)
            if case.samples:
                run.engine.decoding = decoding  # As if it had passed the start-up check.
                fake_graphs.install(gpu)
                rollouts.stand_in(_TOKENS)
            yield trainer, gpu


def unread_weight(
    _read: object, shape: torch.Size, kind: str, dtype: torch.dtype, device: torch.device, _peers: object
) -> tuple[torch.Tensor, object]:
    packed = torch.empty(shape.numel() // 2 // 4, 1, device=device)
    return packed, double_quantize_scales(
        torch.empty(shape.numel() // BLOCK_SIZE, device=device), shape, kind, dtype
    )


def _even_starts(choices: torch.Tensor, count: int) -> list[int]:
    return [len(choices) * expert // count for expert in range(count + 1)]


def _stand_in(case: Case) -> None:
    """For reading the weights, the start-up check and timings, the router, and checks of what the other ranks say."""
    mock.patch("qlora_dist.kernels.grouped.expert_token_offsets", _even_starts).start()
    mock.patch("qlora_dist.models.quantize.quantize", unread_weight).start()
    mock.patch("qlora_dist.models.weight_files.WeightFiles.fingerprint", return_value="").start()
    mock.patch("qlora_dist.engine.checks.kernels.find_kernel_faults", return_value={}).start()
    mock.patch("qlora_dist.engine.checks.kernels.compare_kernel_to_reference", return_value=[]).start()
    mock.patch("qlora_dist.engine.base_matmul.find_int8_kernel_fault", return_value=None).start()
    mock.patch("qlora_dist.training.factory.confirm_int8", return_value=True).start()
    mock.patch("qlora_dist.engine.load.WeightChecksums").start().return_value.__bool__.return_value = False
    mock.patch("qlora_dist.engine.core.EngineCore.verify_weights").start()
    mock.patch("qlora_dist.engine.load.LoadedModelCheck").start().return_value.run.return_value = None
    mock.patch("qlora_dist.engine.plan.measure_speeds", return_value=case.speeds).start()
    mock.patch("qlora_dist.engine.checks.kernels._check_vocabulary_sharding", return_value={}).start()
    mock.patch(
        "qlora_dist.memory.step_plan.host_memory", return_value=_HOST_FOR_A_GPU * min(case.gpus, 8)
    ).start()
    mock.patch("qlora_dist.models.source.ModelSource.context_length", None).start()
    mock.patch("qlora_dist.distributed.fsdp.FSDP1Strategy.is_applied", return_value=True).start()
    if case.flags.get("strategy") == "zero3":
        coordinator = "deepspeed.runtime.zero.partitioned_param_coordinator"
        mock.patch(f"{coordinator}.assert_ints_same_as_other_ranks").start()


def _join(case: Case) -> Ranks:
    on_node = min(case.gpus, 8)
    emulator.plug_in(dataclasses.replace(case.gpu, memory=int(case.gib * GIB)), on_node)
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(case.gpus))
    dist.init_process_group("fake", rank=0, world_size=case.gpus, store=FakeStore())
    return _FirstRank(0, case.gpus, 0, on_node, claim_device(0, on_node), Ranks.alone().watchdog)


def _write_inputs(case: Case, folder: Path) -> Settings:
    generator = np.random.default_rng(0)
    shared = generator.integers(*_TOKENS, case.shared).tolist()
    shared_labels = shared if case.supervises_shared else [IGNORE_LABEL] * case.shared
    with (folder / "rows.jsonl").open("w") as file:
        for own in generator.integers(*_TOKENS, (case.examples, case.own)).tolist():
            row = {"input_ids": shared + own, "labels": shared_labels + own}
            if case.generations:
                row = {"input_ids": generator.integers(*_TOKENS, case.shared).tolist()}
            if case.teacher:
                prompt = generator.integers(*_TOKENS, case.shared).tolist()
                row = {"input_ids": prompt + own, "labels": shared_labels + own}
            print(json.dumps(row), file=file)
    flags = {
        "base_model": str(write_random_model(folder / "model", case.shape, case.blocks, hollow=True)),
        "dataset": str(folder / "rows.jsonl"),
        "cache_dir": str(folder / "cache"),
        "output_dir": str(folder / "run"),
        "global_batch_size": case.examples,
        "max_steps": 2,
        "max_length": case.shared + case.own,
        "train_tokens": "none",
        "base_matmul": "exact",
    }
    if case.generations:
        flags |= {
            "objective": "grpo",
            "reward_funcs": rollouts.write_reward(folder),
            "num_generations": case.generations,
            "max_completion_length": case.own,
        }
    if case.teacher:
        flags |= {
            "objective": "distill",
            "teacher_model": str(_write_teacher(case, folder)),
            "teacher_quantization": "nf4",
            "max_completion_length": case.own,
        }
    return Settings.from_flat(flags | case.flags)


def _write_teacher(case: Case, folder: Path) -> Path:
    assert case.teacher
    if case.teacher != OWN_ADAPTER:
        return write_random_model(folder / "teacher", case.teacher, case.blocks, hollow=True)
    bare = build_empty_model(AutoConfig.from_pretrained(folder / "model"), torch.bfloat16)
    config = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    tensors = get_peft_model_state_dict(get_peft_model(bare, config))
    config.base_model_name_or_path = str(folder / "model")
    config.save_pretrained(str(folder / "teacher"))
    zeros = {name: torch.zeros(it.shape) for name, it in tensors.items()}
    save_file(zeros, folder / "teacher" / "adapter_model.safetensors")
    return folder / "teacher"
