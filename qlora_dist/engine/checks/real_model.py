"""The start-up check on the real model: loaded and sharded, on its devices, it takes an update that is discarded."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor

from qlora_dist.data.batch import collate_packed
from qlora_dist.data.cache import Example, TokenizedDataset
from qlora_dist.engine.checks.checksums import (
    ModelFault,
    TrackedWeight,
    raise_fault_on_all_ranks,
)
from qlora_dist.engine.checks.compare import ReferenceComparison, choose_blocks_to_compare
from qlora_dist.engine.checks.decoding import choose_passing_decoding
from qlora_dist.engine.checks.reference import HostReferenceModel, TrainableTensors
from qlora_dist.engine.checks.trace import (
    SKETCH_SIZE,
    ActivationRecorder,
    ActivationTrace,
    HiddenStateLayout,
    count_sketch,
    trainable_tensor_name,
)
from qlora_dist.engine.core import EngineCore
from qlora_dist.engine.forward import MicroBatch
from qlora_dist.generation.scheduler import DecodingPlan
from qlora_dist.kernels.registry import Kernel
from qlora_dist.models.patching import trainable_token_rows
from qlora_dist.models.skeleton import embedding_and_head_names, get_towers, unwrap_peft
from qlora_dist.runtime.logs import summarize_error

logger = logging.getLogger(__name__)

_CHECK_SEQUENCE_LENGTH = 16
# The shortest prefix that a tree shares.
_SHARED_PREFIX_LENGTH = 8
_FLOAT16_LOSS_SCALE = 2.0**6
# What the ranks' gradients may lose as they are summed, beside their size.
_GRADIENT_SUM_TOLERANCE = 1e-2
_SUMMED_GRADIENT = "the summed gradient"


class LoadedModelCheck:
    """Checks a loaded engine by a dry run. All ranks run it together, and all raise ModelCheckError at a fault."""

    def __init__(self, engine: EngineCore, has_uniform_token_weights: bool) -> None:
        self.engine = engine
        self.has_uniform_token_weights = has_uniform_token_weights
        self.meta_model = engine.plan.meta_model
        self.checksums = engine.checksums
        self._strategy = engine.strategy

    def run(self, store: Sequence[Example] | TokenizedDataset) -> DecodingPlan | None:
        """Checks a model that isn't restored yet. Returns a way of decoding that passes, if one is planned."""
        decoding = self.engine.plan.decoding
        started = time.monotonic()
        self.checksums.finish_loading()
        self.checksums.gather_trainable(unchanged=True)
        replica = self._strategy.ranks.rank // self._strategy.layout.sequence_parallel
        context = getattr(self.meta_model.bare.config.get_text_config(), "max_position_embeddings", None)
        ids = choose_dry_run_tokens(
            store,
            replica,
            context if context and 0 < context < _CHECK_SEQUENCE_LENGTH else _CHECK_SEQUENCE_LENGTH,
        )
        spread, leading = self._choose_blocks()
        with self._nonzero_adapters({*spread, *leading}) as trained:
            dry_run = _DryRunStep(self, ids, spread, leading, trained)
            dry_run.run()
            if decoding:
                shared = self._strategy.ranks.broadcast((ids, dry_run.log_probs, dry_run.logit_spread))
                decoding = choose_passing_decoding(self.engine, decoding, *shared)
        if dry_run.left_out:
            logger.warning(
                f"Some values can't be compared, since they aren't finite: {', '.join(dry_run.left_out)}."
            )
        stages = ["every weight's bits", *dry_run.describe(), "gathering the weights to save them"]
        logger.info(
            f"The real model passes its check, in {time.monotonic() - started:.1f} s:"
            f" {'; '.join(stages + ['decoding'] * bool(decoding))}."
        )
        return decoding

    def _choose_blocks(self) -> tuple[list[int], list[int]]:
        """The blocks to compare, and those in their place if it turns out that none can be skipped."""
        if self.meta_model.quantized_training != "none":
            return [], []  # It rounds in its products, so they differ from plain ones by design.
        bare, threads = self.meta_model.bare, min(self._strategy.ranks.gather(torch.get_num_threads()))
        places = {weight.place for weight in self.checksums.trainable}
        trained = [number for number in range(len(self.checksums.blocks)) if f"block {number}" in places]
        return choose_blocks_to_compare(bare, trained, threads), choose_blocks_to_compare(
            bare, trained, threads, leading_only=True
        )

    @contextlib.contextmanager
    def _nonzero_adapters(self, blocks: set[int]) -> Iterator[TrainableTensors]:
        """Randomises adapters that start at zero, where an error wouldn't show. Gives what the reference needs."""
        strategy, checksums = self._strategy, self.checksums
        if not self.meta_model.lora_config:
            yield TrainableTensors()
            return
        idle = {f"block {number}" for number in set(range(len(checksums.blocks))) - blocks}
        towers = get_towers(self.meta_model.bare)
        values = {
            weight: strategy.gather(weight.parameter).to("cpu", copy=True)
            for weight in checksums.trainable
            if weight.place not in idle and not towers.contains(weight.name)
        }
        zeros = {it: value for it, value in values.items() if ".lora_B." in it.name and not value.any()}
        generator = torch.Generator().manual_seed(0)
        for weight in zeros:
            values[weight] = torch.randn(weight.shape, generator=generator) * 0.1 * weight.shape[-1] ** -0.5
        self._restore({weight: values[weight] for weight in zeros})
        yield self._reference_tensors(values)
        self._restore(zeros)
        checksums.gather_trainable(unchanged=True)

    def _restore(self, values: dict[TrackedWeight, Tensor]) -> None:
        self._strategy.restore((weight.parameter, value, {}) for weight, value in values.items())
        for weight, value in values.items():
            self.checksums.expect(weight, value)

    def _reference_tensors(self, values: dict[TrackedWeight, Tensor]) -> TrainableTensors:
        model = unwrap_peft(self.meta_model.model)
        by_parameter = {weight.parameter: value for weight, value in values.items()}
        rows = {}
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        for name, end in zip(embedding_and_head_names(self.meta_model.bare), ends, strict=True):
            parameter, tokens = (
                trainable_token_rows(end) if isinstance(end, TrainableTokensWrapper) else (None, None)
            )
            if parameter is not None and tokens is not None:
                rows[f"{name}.weight"] = dict(zip(tokens.tolist(), by_parameter[parameter], strict=True))  # type: ignore[index]
        return TrainableTensors({weight.name: value for weight, value in values.items()}, rows)


class _DryRunStep:
    """One update, by the path that training takes, up to the optimizer's own step."""

    def __init__(
        self,
        check: LoadedModelCheck,
        ids: Tensor,
        spread: list[int],
        leading: list[int],
        trained: TrainableTensors,
    ) -> None:
        self._check, self._ids, self._trained = check, ids, trained
        self._spread, self._leading = spread, leading
        self._candidates = {*spread, *leading}
        self._engine, self._strategy, self._ranks = (
            check.engine,
            check.engine.strategy,
            check.engine.strategy.ranks,
        )
        self._dtype = check.meta_model.storage.compute
        self._loss_scale = _FLOAT16_LOSS_SCALE if self._dtype == torch.float16 else 1.0
        self._own_sketches: dict[Tensor, Tensor] = {}
        """Of this rank's own gradients, by parameter."""
        self._comparison: ReferenceComparison | None = None
        self._bypassed: set[int] = set()
        """The blocks that get a gradient from later ones too, which the reference doesn't run."""
        self.log_probs: Tensor
        self.left_out: list[str] = []
        """What overflowed float16, or isn't finite in the reference."""

    @property
    def logit_spread(self) -> float | None:
        return self._comparison.logit_spread if self._comparison and self._comparison.has_head else None

    def describe(self) -> list[str]:
        """Names what was compared, for the log."""
        parts = []
        if comparison := self._comparison:
            parts = [f"block {number}" for number in comparison.blocks] + ["the head"] * comparison.has_head
        compared = [f"{', '.join(parts)} against plain transformers"] if parts else []
        return compared + [_SUMMED_GRADIENT] * (_SUMMED_GRADIENT not in self.left_out)

    def run(self) -> None:
        engine, strategy, checksums = self._engine, self._strategy, self._check.checksums
        engine.set_training_mode(dropout=False)
        batch = MicroBatch(
            [Example(row, row) for row in self._ids.numpy()],
            loss_chunk_tokens=engine.plan.step.memory_plan.choices.loss_chunk_tokens,
            share_prefixes=engine.shares_prefixes,
            has_uniform_token_weights=self._check.has_uniform_token_weights,
        )
        places, shape = self._token_positions(batch)
        blocks = checksums.blocks
        recorder = ActivationRecorder(
            blocks, {0, *self._candidates, len(blocks) - 1}, shape, strategy.sp_group
        )
        compiled = engine.model.compiled
        with contextlib.ExitStack() as stack:
            # The compiled blocks are compared with these in the first update.
            stack.enter_context(compiled.paused() if compiled else contextlib.nullcontext())
            stack.enter_context(engine.caching_adapters())
            stack.enter_context(recorder.recording())
            passes = stack.enter_context(
                checksums.watching(functools.partial(self._watch_gradient, stack, recorder))
            )
            strategy.begin_micro_batch(is_last=True)
            log_probs = strategy.forward(batch)
            self.log_probs = log_probs.detach().cpu()
            self._bypassed = recorder.find_bypassed(log_probs)
            passes.verify()
            self._run_reference(recorder, places, recorder.reads_only_last_block(log_probs))
            self._ranks.barrier()  # On the host, so that no device's collective waits for a slower reference.
            strategy.backward(-log_probs.sum(), self._loss_scale)
        passes.verify()
        own = self._gather_sketches()
        # The update comes first, so that the strategy holds no gradient if the run goes on by other kernels.
        unsummed = self._finish_update(own)
        fault = self._comparison.find_fault(self._read_trace(recorder, own)) if self._comparison else None
        raise_fault_on_all_ranks(fault, self._ranks)
        raise_fault_on_all_ranks(unsummed, self._ranks)
        self.left_out += self._comparison.left_out if self._comparison else []

    def _token_positions(self, batch: MicroBatch) -> tuple[Tensor, tuple[int, int]]:
        """Where each example's tokens stand in the micro-batch, and its rows and columns."""
        if Kernel.PACKING not in self._check.meta_model.kernels:
            return torch.arange(self._ids.numel()).view(self._ids.shape), (len(self._ids), self._ids.shape[1])
        row = collate_packed(batch.examples, torch.device("cpu"), share=batch.share_prefixes)
        places = np.stack([row.segments.positions(leaf) for leaf in row.leaves])
        return torch.from_numpy(places), (1, row.input_ids.shape[1])

    def _watch_gradient(
        self,
        stack: contextlib.ExitStack,
        recorder: ActivationRecorder,
        weight: TrackedWeight,
        received: Tensor,
    ) -> None:
        """The hook gets this rank's gradient before any engine reduces it."""

        def keep(gradient: Tensor) -> None:
            self._own_sketches[weight.parameter] = count_sketch(gradient)

        if received.requires_grad:
            stack.enter_context(received.register_hook(keep))
            if weight.place.startswith("block "):
                recorder.note_weight(int(weight.place.removeprefix("block ")), received)

    def _run_reference(self, recorder: ActivationRecorder, places: Tensor, with_head: bool) -> None:
        meta_model = self._check.meta_model
        # A block that is skipped can't leave anything for a later one.
        is_chain = recorder.passes_tensors or recorder.shares_state
        chosen = self._leading if is_chain else self._spread
        last = len(self._check.checksums.blocks) - 1
        obstacle: str | None
        if recorder.axis is None:
            obstacle = "its hidden states have an unknown layout"
        elif not recorder.calls[last] or any(recorder.calls[it] > 1 for it in (0, *chosen, last)):
            obstacle = "they don't run once each"
        else:
            real, layout = recorder.read(self.log_probs), HiddenStateLayout(places, recorder.axis)
            try:
                training = self._engine.model.model.training
                reference = HostReferenceModel(
                    meta_model, self._engine.plan.reader, chosen, self._trained, training=training
                )
                self._comparison = ReferenceComparison(
                    reference,
                    meta_model.bare,
                    self._ids,
                    layout,
                    real,
                    self._dtype,
                    with_head=with_head and not recorder.passes_tensors,
                )
                recorder.set_gradients(self._comparison.gradients)
                obstacle = None
            except Exception as error:
                logger.debug("The reference failed:", exc_info=True)
                obstacle = f"the reference doesn't run on the host ({summarize_error(error)})"
        obstacle = next(filter(None, self._ranks.gather(obstacle)), None)
        if obstacle:
            logger.warning(f"The real model's blocks can't be compared with plain transformers: {obstacle}.")
            self._comparison = None

    def _gather_sketches(self) -> Tensor:
        """[ranks, trainable tensors, sketch], sent by another way than the gradients go."""
        zero = torch.zeros(SKETCH_SIZE, device=self._ranks.device.torch)
        trainable = self._check.checksums.trainable
        own = torch.stack([self._own_sketches.get(weight.parameter, zero) for weight in trainable])
        return torch.stack(self._ranks.gather(own.cpu()))

    def _read_trace(self, recorder: ActivationRecorder, sketches: Tensor) -> ActivationTrace:
        trace = recorder.read(self.log_probs)
        if trace.head_gradient is not None:
            trace.head_gradient /= self._loss_scale
        size = self._strategy.layout.sequence_parallel
        of_micro_batch = sketches[self._ranks.rank // size * size :][:size].sum(0)
        for number in self._bypassed:
            trace.input_gradients.pop(number, None)
        for number in self._candidates - self._bypassed:
            trace.weight_gradients[number] = {
                trainable_tensor_name(weight.name): it
                for weight, it in zip(self._check.checksums.trainable, of_micro_batch, strict=True)
                if weight.place == f"block {number}"
            }
        return trace

    def _finish_update(self, sketches: Tensor) -> ModelFault | None:
        """Reduce, clip and discard the gradient. A fault if it isn't the mean of the ranks' own, `sketches`."""
        strategy, trainable = self._strategy, self._check.checksums.trainable
        parameters = list(dict.fromkeys(weight.parameter for weight in trainable))
        reduced = {
            parameter: torch.cat(
                [count_sketch(gradient), torch.linalg.vector_norm(gradient.flatten(), keepdim=True)]
            )
            for parameter, gradient in zip(parameters, strategy.reduced_gradients(parameters), strict=True)
        }
        norm = strategy.finish_update_without_step(self._loss_scale)
        if not sketches.isfinite().all():
            self.left_out.append(_SUMMED_GRADIENT)
            return None  # Training skips such an update, and says so.
        found = torch.stack([reduced[weight.parameter][:-1] for weight in trainable]).cpu().double()
        sizes = sketches.double().square().sum((0, 2)).sqrt().clamp(min=1e-30)
        errors = (found * self._ranks.world_size - sketches.double().sum(0)).norm(dim=1) / sizes
        for weight, error in zip(trainable, errors.tolist(), strict=True):
            if not error <= _GRADIENT_SUM_TOLERANCE:
                detail = (
                    f"the gradient of {weight.name} differs from the mean of the ranks' own by {error:.1e}"
                )
                return ModelFault(weight.place, "reducing the gradients", detail)
        expected = torch.stack([it[-1] for it in reduced.values()]).cpu().double().norm() / self._loss_scale
        if expected.isfinite() and not math.isclose(norm, expected, rel_tol=_GRADIENT_SUM_TOLERANCE):
            detail = f"the gradient's norm comes out as {norm:.4g}, and is {expected:.4g}"
            return ModelFault("the whole model", "clipping", detail)
        return None


def choose_dry_run_tokens(store: Sequence[Example] | TokenizedDataset, replica: int, length: int) -> Tensor:
    """Three sequences of `length` tokens from the data. Two start alike, and each replica has its own."""
    numbers = range(3 * replica, 3 * replica + 3)
    texts = [ids[ids >= 0] for ids in (store[number % len(store)].input_ids for number in numbers)]
    # Each ends at another distance from its example's end, since a template may end all examples alike.
    rows = np.stack(
        [np.resize(np.roll(text, it)[::-1], length)[::-1] for text, it in zip(texts, numbers, strict=True)]
    )
    shared = min(_SHARED_PREFIX_LENGTH, length // 2)
    rows[:2, :shared] = np.resize(texts[0], shared)
    return torch.from_numpy(rows.astype(np.int64))
