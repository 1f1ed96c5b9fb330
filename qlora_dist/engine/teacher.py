"""A teacher: a frozen model beside an engine's own, whose next-token distributions that one learns.

It runs each micro-batch just before the student does, on the same ranks, and leaves only its LM head's input.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from qlora_dist.data.cache import Example
from qlora_dist.engine.core import BeforePass, EngineCore
from qlora_dist.engine.load import load_engine, tune_host_allocator
from qlora_dist.engine.plan import EnginePlan, require_same_on_all_ranks
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import InferenceModel
from qlora_dist.errors import ExplainedError
from qlora_dist.generation.sampling import Request
from qlora_dist.kernels.divergence import TeacherLogits
from qlora_dist.kernels.head import LMHeadOptions, LMHeadWeights, VocabShards, with_whole_weight
from qlora_dist.losses.base import ExampleGroup
from qlora_dist.memory.sizes import TeacherSizes, measure_model_sizes
from qlora_dist.memory.step_plan import plan_teacher_step
from qlora_dist.models.adapter_switch import FrozenLora, as_frozen_loras, plain_lora_layers
from qlora_dist.models.load import WeightReader, model_fingerprint
from qlora_dist.models.lora import layers_to_leave_unquantized
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.models.save import build_generation_config
from qlora_dist.models.skeleton import find_batching_obstacle
from qlora_dist.models.source import ModelSource

logger = logging.getLogger(__name__)


@dataclass
class TeacherPlan:
    """How a teacher will be held, decided from its config and its adapter alone."""

    planner: ModelPlanner
    meta_model: MetaModel
    shared: Mapping[str, FrozenLora] | None
    """If it runs on the student's base weights: its adapter, which may be empty."""
    has_same_base: bool = False
    """Whether its base is the student's, quantised alike. It may still be loaded apart."""
    role: str = "teacher"
    """What the log calls it."""
    _reader: WeightReader | None = None

    @classmethod
    def of(
        cls,
        teacher: InferenceModel,
        quantization: str,
        student: ModelPlanner,
        student_model: MetaModel,
        *,
        loadable: bool = True,
        role: str = "teacher",
    ) -> "TeacherPlan":
        """It computes in the student's dtype. `loadable` is as for `ModelPlanner.build`."""
        own = student.source.settings
        planner = ModelPlanner.for_inference(teacher, student.ranks, quantization, own.dtype, own.fast_path)
        is_quantized_alike = planner.source.settings.quantization == own.quantization
        has_same_base = is_quantized_alike and has_same_files(planner.source, student.source)
        if has_same_base:
            meta_model = planner.build(loadable=loadable, kernels=student_model.kernels)
            shared = as_frozen_loras(meta_model)
            if not (obstacle := _obstacle_to_sharing(meta_model, shared, student_model)):
                return cls(planner, meta_model, shared, has_same_base, role)
            logger.info(
                f"The {role} can't share the student's base, since {obstacle}, so it is loaded apart."
            )
        return cls(planner, planner.build(loadable=loadable), None, has_same_base, role)

    def sizes(self, longest: int, extra_tokens: int = 0, *, on_cpu: bool) -> TeacherSizes:
        """For the memory plan. Its examples may have `extra_tokens` more than the student's `longest`."""
        return TeacherSizes(
            measure_model_sizes(self.meta_model, on_cpu=on_cpu, is_frozen=True),
            self.shared is not None,
            extra_tokens,
            takes_batches=not find_batching_obstacle(self.meta_model.bare.config, longest + extra_tokens),
        )

    def open_weights(self) -> str:
        """Downloads and checks its weight files, and returns their fingerprint. All ranks call this."""
        planner = self.planner
        self._reader = planner.open_weights(self.meta_model)
        own = model_fingerprint(planner.source, self._reader.files) if planner.ranks.local_rank == 0 else None
        return str(require_same_on_all_ranks(planner.ranks, self.role, own))

    def load(
        self,
        student: EngineCore,
        between_units: BeforePass = lambda: None,
        decodes: tuple[Collection[int], int] | None = None,
    ) -> "Teacher":
        """Loads it in the student's layout. `decodes` has its stop tokens and its longest sequence, if it generates."""
        stops = (
            decodes and build_generation_config(self.planner.source, list(decodes[0])).eos_token_id
        ) or ()
        if self.shared is not None:
            logger.info(f"The {self.role} shares the base weights of the model that is trained.")
            return Teacher(student, self.shared, stops)
        assert self._reader
        logger.info(f"Loading the {self.role}.")
        theirs = student.plan
        step = plan_teacher_step(theirs.step)
        settings = theirs.settings.replace(base_matmul="exact")
        plan = EnginePlan(settings, self.planner, self.meta_model, self._reader, theirs.lengths, step)
        if decodes:
            plan.plan_decoding(*decodes)
        engine = load_engine(plan, between_units=between_units)
        if plan.step.layout.sequence_parallel != step.layout.sequence_parallel:
            # It was planned anew, with fewer kernels. Both models must split a micro-batch alike.
            raise ExplainedError(
                f"The {self.role} passes its check only with kernels that can't split a sequence as this run does.",
                "Add --sequence_parallel 1.",
            )
        tune_host_allocator(theirs)
        return Teacher(engine, None, stops)


def has_same_files(one: ModelSource, other: ModelSource) -> bool:
    def place(source: ModelSource) -> object:
        settings = source.settings
        path = Path(settings.base_model).expanduser()
        return path.resolve() if path.is_dir() else (settings.base_model, settings.revision or "main")

    return place(one) == place(other)


def _obstacle_to_sharing(
    teacher: MetaModel, adapter: Mapping[str, FrozenLora] | None, student: MetaModel
) -> str | None:
    is_changed = student.frozen_values or teacher.vocab_size != student.vocab_size
    if not student.lora_config or is_changed or layers_to_leave_unquantized(student.model, student.bare):
        return "the student changes it"
    if adapter is None:
        return "its adapter is more than plain LoRA"
    if lacking := adapter.keys() - plain_lora_layers(student.model).keys():
        return f"it adapts {min(lacking)}, where the student has no plain LoRA"
    return None


class Teacher:
    """A loaded teacher. All ranks call each method together."""

    def __init__(
        self, engine: EngineCore, adapter: Mapping[str, FrozenLora] | None, stops: Collection[int] = ()
    ) -> None:
        """With an `adapter`, the engine is the student's. An empty one leaves the student's base alone."""
        device = engine.ranks.device.torch
        self._engine, self._stops = engine, frozenset(stops)
        self._adapter = adapter and {
            name: FrozenLora(
                down.to(device, torch.float32, copy=True), up.to(device, torch.float32, copy=True), scale
            )
            for name, (down, up, scale) in adapter.items()
        }
        self._head = _HeadRecorder(is_gathered=engine.strategy.layout.traits.shards_weights)

    @torch.no_grad()
    def logits(self, examples: Sequence[Example], temperature: float = 1.0) -> TeacherLogits:
        """Runs this rank's micro-batch, which may be empty, up to the LM head."""
        groups = [ExampleGroup((place,), (example,)) for place, example in enumerate(examples)]
        with self._active():
            states = self._engine.forward(groups, temperature=temperature, head_function=self._head)
        if self._adapter is None:
            self._engine.strategy.release()
        return TeacherLogits(states, self._head.recorded, gathered_from=self._head.shards)

    @property
    def engine_plan(self) -> EnginePlan:
        """That of the engine which runs it."""
        return self._engine.plan

    def sample(self, requests: Sequence[Request], before_pass: BeforePass) -> None:
        """Completes the requests, as `EngineCore.sample` does."""
        assert self._engine.plan.decoding
        decoding = dataclasses.replace(self._engine.plan.decoding, stops=self._stops)
        with self._active(), self._engine.sampling(len(requests), before_pass, decoding) as complete:
            complete(requests)
        self._engine.drop_replica()

    def drop_head(self) -> None:
        """Frees its copy of a sharded LM head, until `logits` needs it again."""
        self._head.recorded = None

    def close(self) -> None:
        if self._adapter is None:
            self._engine.close()

    def _active(self) -> contextlib.AbstractContextManager[None]:
        if self._adapter is None:
            return contextlib.nullcontext()
        return self._engine.adapter_switch.replaced_by(self._adapter)


class _HeadRecorder:
    """The `HeadFunction` that passes the LM head's input on, and keeps the head, whole, from its first call."""

    def __init__(self, *, is_gathered: bool) -> None:
        self._is_gathered = is_gathered
        self.recorded: tuple[LMHeadWeights, LMHeadOptions] | None = None
        self.shards: VocabShards | None = None

    def for_tokens(self, places: Tensor) -> "_HeadRecorder":
        return self

    def from_hidden(self, hidden: Tensor, head: LMHeadWeights, options: LMHeadOptions) -> Tensor:
        self.recorded = (self.recorded[0] if self.recorded else self._kept(head), options)
        self.shards = head.shards
        return hidden.to(options.dtype)

    def from_logits(self, logits: Tensor) -> Tensor:
        return logits

    def _kept(self, head: LMHeadWeights) -> LMHeadWeights:
        def kept(tensor: Tensor | None) -> Tensor | None:
            # What a strategy has gathered, it frees again.
            return tensor if tensor is None else tensor.detach().to(copy=self._is_gathered)

        whole = with_whole_weight(head)
        weight = whole.weight if head.shards else kept(head.weight)
        assert weight is not None
        return whole._replace(weight=weight, bias=kept(head.bias), rows=kept(head.rows))
