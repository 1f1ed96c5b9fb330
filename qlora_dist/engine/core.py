"""The engine's core: forward and backward passes over examples in memory, optimizer steps and generation.

The trainer, `evaluate`, `generate`, the start-up check and a user's `Engine` all run on it. It knows no data set,
schedule or run folder. All ranks call each method together, with the same arguments, and get the same result.
"""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qlora_dist.checkpoint.format import TrainingState
from qlora_dist.checkpoint.resume import RESUME_FIX, restore_tensors
from qlora_dist.data.batch import split_into_micro_batches
from qlora_dist.data.images import image_keys_in
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.distributed.strategy import Strategy
from qlora_dist.engine.checks.checksums import WeightChecksums
from qlora_dist.engine.forward import ROUTER_AUX_LOSS, LogProbModel, MicroBatch
from qlora_dist.engine.optimizer import LossScale
from qlora_dist.engine.outputs import LossMetrics, OptimStepOutput
from qlora_dist.engine.plan import EnginePlan
from qlora_dist.errors import InputError
from qlora_dist.generation.decode import (
    any_rank_works,
    make_scheduler,
    own_share,
    run_on_all_ranks,
    share_results,
)
from qlora_dist.generation.padded import PaddedDecodeBatch
from qlora_dist.generation.sampling import Request
from qlora_dist.generation.scheduler import DecodingPlan, Scheduler
from qlora_dist.kernels.head import HeadFunction
from qlora_dist.kernels.registry import choose_int8_kernels
from qlora_dist.losses.base import ExampleGroup, Objective
from qlora_dist.memory.step_plan import plan_after_oom
from qlora_dist.models.adapter_switch import AdapterSwitch
from qlora_dist.models.block_wrappers import checkpoint_blocks
from qlora_dist.models.replica import DecodingReplica
from qlora_dist.models.skeleton import find_decoder_blocks, unwrap_peft
from qlora_dist.runtime.host_memory import trim_heap
from qlora_dist.runtime.launch import StopRequested

logger = logging.getLogger(__name__)


# Groups for each rank that a pass with no gradient splits at once, so that splitting stays quick.
_GROUPS_SPLIT_TOGETHER = 256
_OPTIMIZER_STATES_GATHERED = 8

BeforePass = Callable[[], object]
"""Called on all ranks together before each forward pass. It may raise, to give the work up."""


@dataclass
class EngineCore:
    """A loaded and sharded model, with its strategy, its optimizer and its memory plan. `load_engine` makes it."""

    plan: EnginePlan
    model: LogProbModel
    strategy: Strategy
    checksums: WeightChecksums
    trainable: Mapping[str, nn.Parameter]
    """By the names under which they are saved."""
    loss_scale: LossScale
    base_weight_bytes: int
    """What this rank holds."""
    uses_dropout: bool = False
    step: int = 0
    """Optimizer steps so far. Dropout and noise are seeded from it, so a checkpoint needs no generator's state."""
    skipped_steps: int = 0
    backward_calls: int = 0
    """Calls of `forward_backward` whose gradient waits for the next step."""
    _has_last_micro_batch: bool = False
    _has_gathered_state: bool = False
    _replicas: dict[object, DecodingReplica] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.adapter_switch = AdapterSwitch(self.plan.meta_model.model)
        self.apply_base_matmul()

    def apply_base_matmul(self) -> None:
        """Gives the quantised layers the plan's arithmetic and caches."""
        is_int8 = self.plan.settings.model.base_matmul == "int8"
        kernels = choose_int8_kernels(self.ranks.device.torch) if is_int8 else None
        self.model.base_matmul.select(kernels, self.model, self.plan.step.memory_plan.choices.kept)

    @property
    def ranks(self) -> Ranks:
        return self.strategy.ranks

    def forward_backward(
        self,
        objective: Objective,
        groups: Sequence[ExampleGroup],
        before_pass: BeforePass = lambda: None,
        *,
        ends_update: bool = True,
        upcoming: Sequence[ExampleGroup] = (),
    ) -> LossMetrics:
        """Adds the gradient of the objective's loss over `groups`, however the ranks and micro-batches share them.

        `ends_update` promises that `optim_step` comes next. The images of the `upcoming` groups are read ahead.
        """
        denominators = objective.denominators(groups)
        if self.model.router_loss:
            denominators[ROUTER_AUX_LOSS] = sum(len(group.examples) for group in groups)
        self.set_training_mode(dropout=self.uses_dropout and objective.takes_noise)
        earlier = self._copy_gradients()
        while (
            total := self._try_backward(objective, groups, denominators, before_pass, ends_update, upcoming)
        ) is None:
            self._restore_gradients(earlier)
            self._use_less_memory()
        self.backward_calls += 1
        self._has_last_micro_batch = ends_update
        with self.strategy.waits.timing():
            self.ranks.sum(total).div_(self.sequence_parallel_size)
        if self.model.compiled:
            self.model.compiled.sync_check_result(self.ranks)
        return LossMetrics(objective, denominators, total)

    def optim_step(self) -> OptimStepOutput:
        """Averages and clips the gradient, and steps the optimizer unless the gradient isn't finite."""
        self._end_accumulation()
        # Ranks that hold the same weights must round them alike, if the optimizer rounds at random.
        torch.manual_seed(derive_seed(self.plan.settings.optimizer.seed, self.step))
        output = OptimStepOutput(self.strategy.finish_update(self.loss_scale.value))
        self.loss_scale.update(overflowed=output.skipped)
        self.step += 1
        self.skipped_steps += output.skipped
        if not self._has_gathered_state:
            self._try_gathering_state()
        return output

    def zero_grad(self) -> None:
        """Drops the gradient that waits for a step. Only a whole update resets the state of FSDP and DeepSpeed."""
        self._end_accumulation()
        self.strategy.finish_update_without_step(self.loss_scale.value)

    @torch.no_grad()
    def log_probs(
        self,
        groups: Sequence[ExampleGroup],
        before_pass: BeforePass = lambda: None,
        temperature: float = 1.0,
        head_function: Callable[[Sequence[ExampleGroup]], HeadFunction | None] = lambda _: None,
    ) -> list[Tensor]:
        """For each group, its supervised tokens' log-probabilities, with no gradient and on the host."""
        self.model.eval()
        self.drop_replica()
        own: dict[int, np.ndarray] = {}
        together = _GROUPS_SPLIT_TOGETHER * self.ranks.world_size

        def score(positions: list[int]) -> None:
            batch = [groups[position] for position in positions]
            log_probs = self.forward(batch, temperature=temperature, head_function=head_function(batch))
            ends = np.cumsum([group.supervised for group in batch], dtype=int)
            own.update(zip(positions, np.split(log_probs.cpu().numpy(), ends), strict=False))

        def try_scoring(start: int) -> bool:
            micro_batches = self._split(groups, start, start + together)
            self._prefetch_images(_image_keys(groups, micro_batches))
            return self._run_micro_batches(micro_batches, score, before_pass)

        for start in range(0, len(groups), together):
            while not try_scoring(start):
                self._use_less_memory()
        self.strategy.release()
        found = {position: it for theirs in self.ranks.gather(own) for position, it in theirs.items()}
        return [torch.tensor(found[position]) for position in range(len(groups))]

    def sample(
        self, requests: Sequence[Request], before_pass: BeforePass = lambda: None
    ) -> Sequence[Request]:
        """Completes the requests, each rank a share of them, and returns them with all completions filled in."""
        if requests:
            with self.sampling(len(requests), before_pass) as complete:
                complete(requests)
        return requests

    @contextlib.contextmanager
    def sampling(
        self, most: int, before_pass: BeforePass, decoding: DecodingPlan | None = None
    ) -> Iterator[Callable[[Sequence[Request]], None]]:
        """Gives a function like `sample`, for up to `most` requests at a time. Its calls share one KV cache."""
        assert self.plan.decoding
        ranks, decoding = self.ranks, (decoding or self.plan.decoding).with_at_most(most)
        is_sharded = self.strategy.layout.traits.shards_weights and not decoding.replica
        meet = functools.partial(any_rank_works, ranks, True, before_pass) if is_sharded else lambda: None

        def complete(requests: Sequence[Request]) -> None:
            own = own_share(requests, decoding, ranks)
            for place in own:
                scheduler.add(requests[place])
            self._prefetch_images(key for place in own for key in image_keys_in(requests[place].prompt))
            run_on_all_ranks(scheduler, ranks, before_pass, self._idle_decoding_pass if is_sharded else None)
            share_results(requests, own, ranks)

        with self.open_scheduler(decoding, meet) as scheduler:
            yield complete

    @contextlib.contextmanager
    def open_scheduler(
        self, decoding: DecodingPlan | None = None, before_pass: BeforePass = lambda: None
    ) -> Iterator[Scheduler]:
        """Makes the weights ready for a round of decoding, in which they must not change, and gives its scheduler."""
        decoding = decoding or self.plan.decoding
        assert decoding
        self.model.eval()
        run: Callable[[Any], Tensor] = self._replica_for(decoding) or self.strategy.forward

        def forward(batch: object) -> Tensor:
            before_pass()
            return run(batch)

        scheduler = make_scheduler(forward, decoding, self.ranks.device.torch)
        scheduler.can_retry = bool(decoding.replica) or not self.strategy.layout.traits.shards_weights
        try:
            with self.caching_adapters(), self.model.base_matmul.exact(), contextlib.closing(scheduler):
                yield scheduler
        except (StopRequested, InputError):
            self.strategy.release()
            raise
        self.strategy.release()

    @property
    def state(self) -> TrainingState:
        """What a saved state needs beside the tensors."""
        return TrainingState(
            step=self.step,
            skipped_updates=self.skipped_steps,
            loss_scale=self.loss_scale.value if self.loss_scale.is_dynamic else None,
            loss_scale_good_updates=self.loss_scale.good_updates,
        )

    def restore(self, checkpoint: Path, state: TrainingState, fix: str = RESUME_FIX) -> None:
        """Loads the weights and the optimizer's state from any layout. `fix` is the advice if they don't fit."""
        restore_tensors(checkpoint, self.strategy, self.trainable, self.plan.meta_model.bare, fix)
        if state.step == state.skipped_updates:
            self.strategy.reset_optimizer()  # It had no state yet.
        self.step, self.skipped_steps = state.step, state.skipped_updates
        dtype = self.plan.settings.model.dtype
        self.loss_scale = LossScale.for_dtype(dtype, state.loss_scale, state.loss_scale_good_updates)
        self.verify_weights()

    def verify_weights(self) -> None:
        """Raises ModelCheckError unless a forward pass gets the base as loaded, and what the optimizer holds."""
        if self.plan.optimizer:
            self.checksums.gather_trainable(unchanged=False)
        self.model.eval()
        with torch.no_grad(), self.model.base_matmul.exact(), self.checksums.watching() as passes:
            self.forward([])
        passes.verify()
        self.strategy.release()

    def close(self) -> None:
        """Lets go of the model, so that the process can load another."""
        self.drop_replica()
        self.strategy.close()

    def drop_replica(self) -> None:
        """Frees the copy for decoding that an engine which doesn't train has kept."""
        self._replicas.clear()

    def adapter_disabled(self) -> contextlib.AbstractContextManager[None]:
        """Makes passes with no gradient run the base alone."""
        return self.adapter_switch.replaced_by({})

    def caching_adapters(self) -> contextlib.AbstractContextManager[None]:
        """While the weights don't change, casts the adapters only once, if the memory plan has room for that."""
        layout = self.strategy.layout
        is_sharded = layout.shard_adapters or layout.traits.shards_adapters
        if self.plan.step.memory_plan.choices.kept == "nothing" or is_sharded:
            return contextlib.nullcontext()
        return self.model.stacks.caching()

    def set_training_mode(self, *, dropout: bool) -> None:
        self.model.train()
        if not dropout and self.plan.has_dropout:
            self.model.model.eval()

    @property
    def shares_prefixes(self) -> bool:
        """Whether micro-batches are prefix trees. Dropout and noise, drawn for each example, leave nothing to share."""
        is_random = self.uses_dropout or self.plan.settings.optimizer.neftune_noise_alpha
        return self.model.can_share_prefixes and not (self.model.training and is_random)

    @property
    def sequence_parallel_size(self) -> int:
        """How many ranks get the same micro-batch. Each computes its whole loss, and a part of its gradient."""
        return self.strategy.layout.sequence_parallel

    @property
    def encoded_image_tokens(self) -> int:
        """How many tokens this rank's vision encoder has computed so far."""
        return self.model.vision.tower.tokens_computed if self.model.vision else 0

    def _try_backward(
        self,
        objective: Objective,
        groups: Sequence[ExampleGroup],
        denominators: Mapping[str, float],
        before_pass: BeforePass,
        ends_update: bool,
        upcoming: Sequence[ExampleGroup],
    ) -> Tensor | None:
        """Runs this rank's micro-batches, and returns their sums. None if any rank ran out of memory."""
        seed = self.plan.settings.optimizer.seed
        torch.manual_seed(derive_seed(seed, self.step, self.ranks.rank, 2 * self.backward_calls))
        micro_batches = self._split(groups)
        if self.model.vision:
            self._prefetch_images(
                [*_image_keys(groups, micro_batches), *_image_keys(upcoming, self._split(upcoming))]
            )
        count = 1 + len(objective.measured) + bool(self.model.router_loss)
        total = torch.zeros(count, dtype=torch.float32, device=self.ranks.device.torch)

        def backward(positions: list[int]) -> None:
            self.strategy.begin_micro_batch(is_last=ends_update and positions is micro_batches[-1])
            total.add_(self._backward(objective, [groups[position] for position in positions], denominators))

        with self.caching_adapters():
            return total if self._run_micro_batches(micro_batches, backward, before_pass) else None

    def _backward(
        self, objective: Objective, groups: list[ExampleGroup], denominators: Mapping[str, float]
    ) -> Tensor:
        """One micro-batch's forward and backward pass. Returns its share of the loss and of each metric."""
        settings, router_loss = self.plan.settings.optimizer, self.model.router_loss
        is_noisy = settings.neftune_noise_alpha and objective.takes_noise
        noisy = [index for group in groups for index in group.indices] if is_noisy else []
        noise_seeds = [derive_seed(settings.seed, self.step, index, 1) for index in noisy]
        head_function = objective.head_function(groups)
        with router_loss.recording() if router_loss else contextlib.nullcontext():
            log_probs = self.forward(
                groups, objective.has_uniform_token_weights, noise_seeds, objective.temperature, head_function
            )
        sums = objective.sums(log_probs, groups) if groups else {}
        shares = {name: value / (denominators[name] or 1) for name, value in sums.items()}
        # A rank with no group still needs a backward pass, to stay in step.
        zero = log_probs[:0].sum()
        metrics = [shares.pop(name, zero) for name in objective.measured]
        loss = trained_on = sum(shares.values(), start=zero)
        if router_loss:
            # A rank with no group ran a dummy example, which counts for nothing.
            summed = router_loss.summed_loss(self.strategy.sp_group) * bool(groups)
            metrics.append(summed / (denominators[ROUTER_AUX_LOSS] or 1))
            trained_on = loss + objective.balances_routers * router_loss.coefficient * metrics[-1]
        # The strategies average over ranks.
        self.strategy.backward(trained_on * self.ranks.world_size, self.loss_scale.value)
        return torch.stack([it.detach() for it in (loss, *metrics)])

    def forward(
        self,
        groups: Sequence[ExampleGroup],
        has_uniform_token_weights: bool = False,
        noise_seeds: Sequence[int] = (),
        temperature: float = 1.0,
        head_function: HeadFunction | None = None,
    ) -> Tensor:
        """One forward pass over this rank's own micro-batch, which may be empty."""
        batch = MicroBatch(
            [example for group in groups for example in group.examples],
            loss_chunk_tokens=self.plan.step.memory_plan.choices.loss_chunk_tokens,
            share_prefixes=self.shares_prefixes,
            as_trie=any(group.is_trie for group in groups),
            has_uniform_token_weights=has_uniform_token_weights,
            noise_alpha=self.plan.settings.optimizer.neftune_noise_alpha or 0.0,
            noise_seeds=noise_seeds,
            temperature=temperature,
            head_function=head_function,
        )
        return self.strategy.forward(batch)

    def _split(
        self, groups: Sequence[ExampleGroup], start: int = 0, stop: int | None = None
    ) -> list[list[int]]:
        """This rank's micro-batches of `groups[start:stop]`, as positions in `groups`. Some may be empty."""
        size = self.sequence_parallel_size
        tokens = [[example.input_ids for example in group.examples] for group in groups[start:stop]]
        if not tokens:
            return [[]]
        by_replica = split_into_micro_batches(
            tokens,
            self.ranks.world_size // size,
            self.plan.step.limit,
            share=self.shares_prefixes,
            as_trie=groups[start].is_trie,
        )
        return [[start + position for position in part] for part in by_replica[self.ranks.rank // size]]

    def _run_micro_batches(
        self, micro_batches: list[list[int]], run: Callable[[list[int]], None], before_pass: BeforePass
    ) -> bool:
        """Runs each in turn. Returns False, on all ranks, if any ran out of memory and the strategy can retry."""
        strategy = self.strategy
        is_out_of_memory = False
        for positions in micro_batches:
            with strategy.waits.timing():
                before_pass()
            if is_out_of_memory:
                continue
            try:
                run(positions)
            except torch.OutOfMemoryError as error:
                if not strategy.can_retry_update:
                    raise
                logger.debug(f"This rank ran out of memory: {error}")
                is_out_of_memory = True
        with strategy.waits.timing():
            return not (strategy.can_retry_update and self.ranks.max(is_out_of_memory)[0])

    def _use_less_memory(self) -> None:
        """Moves on to the planner's next way of saving memory. Raises if there is none."""
        before = self.plan.step.memory_plan.choices
        self.plan.step = plan_after_oom(self.plan.step)
        now = self.plan.step.memory_plan.choices
        self.apply_base_matmul()
        blocks = find_decoder_blocks(unwrap_peft(self.model.model))
        checkpoint_blocks(blocks[before.checkpointed_blocks : now.checkpointed_blocks])

    def _copy_gradients(self) -> dict[nn.Parameter, Tensor]:
        """The gradient of earlier calls, which a retry must go back to. A whole model's waits on the host."""
        if not (self.backward_calls and self.strategy.can_retry_update):
            return {}
        device = self.ranks.device.torch if self.plan.meta_model.lora_config else "cpu"
        return {it: it.grad.to(device, copy=True) for it in self.trainable.values() if it.grad is not None}

    def _restore_gradients(self, gradients: Mapping[nn.Parameter, Tensor]) -> None:
        self.model.zero_grad()
        for tensor, gradient in gradients.items():
            tensor.grad = gradient.to(tensor.device, copy=True)

    def _end_accumulation(self) -> None:
        """DeepSpeed reduces the gradient in a micro-batch that it knows to be the last, so it may get an empty one."""
        if self.strategy.layout.traits.engine == "deepspeed" and not self._has_last_micro_batch:
            self.set_training_mode(dropout=False)
            self.strategy.begin_micro_batch(is_last=True)
            self.strategy.backward(self.forward([])[:0].sum(), self.loss_scale.value)
        self.backward_calls = 0
        self._has_last_micro_batch = False

    def _try_gathering_state(self) -> None:
        """Gathers some of the optimizer's state as a save does, so that a fault in that shows after the first step."""
        tensors = list(self.trainable.values())
        for tensor in tensors[:: max(1, len(tensors) // _OPTIMIZER_STATES_GATHERED)]:
            self.strategy.gather_state(tensor)
        self._has_gathered_state = True

    def _replica_for(self, decoding: DecodingPlan) -> DecodingReplica | None:
        """An engine that doesn't train keeps its last copy, until it needs the memory for another kind of pass."""
        key = (decoding.replica, decoding.limit.rows == 1, self.adapter_switch.is_switched)
        self._replicas = {key: self._replicas[key]} if key in self._replicas else {}
        if key in self._replicas or not decoding.replica:
            return self._replicas.get(key)
        if self.plan.optimizer and self.ranks.device.is_cpu:
            trim_heap()  # The replica's blocks don't fit the activations' holes, so memory would creep up.
        replica = DecodingReplica(self.plan.meta_model, self.strategy, decoding.replica, is_single_row=key[1])
        if not self.plan.optimizer:
            self._replicas[key] = replica
        return replica

    @torch.no_grad()
    def _idle_decoding_pass(self) -> None:
        self.strategy.forward(PaddedDecodeBatch([[0, 0]], use_cache=False))

    def _prefetch_images(self, keys: Iterable[int]) -> None:
        if self.model.vision:
            self.model.vision.tower.prefetch(keys)


def _image_keys(groups: Sequence[ExampleGroup], micro_batches: list[list[int]]) -> Iterator[int]:
    for position in itertools.chain(*micro_batches):
        for example in groups[position].examples:
            yield from image_keys_in(example.input_ids)


def derive_seed(*numbers: int) -> int:
    """One seed from several numbers."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])
