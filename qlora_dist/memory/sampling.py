"""Plans an update's sampling: how the model is held, how many sequences run at once, and the peak."""

import bisect
import math
from dataclasses import dataclass

from qlora_dist.kernels.head import SLICE_ELEMENTS
from qlora_dist.kernels.kv_cache import PAGE_TOKENS, pages_for, rows_gathered_together
from qlora_dist.memory.estimate import MemoryEstimate, bytes_between_updates
from qlora_dist.memory.options import MemoryOptions, ParallelSetup
from qlora_dist.memory.sizes import ModelSizes
from qlora_dist.memory.weights import BytesByPart, live_unsharded_bytes, shards_vocabulary
from qlora_dist.models.replica import ReplicaForm
from qlora_dist.models.skeleton import find_batching_obstacle

# Beyond these, a larger batch generates hardly faster.
MAX_CPU_BATCH = 64
MAX_GPU_BATCH = 256
# Enough to keep a device busy. More would only take room from the KV cache.
_PREFILL_TOKENS = 2048
# Float32 copies of a step's logits that the sampler holds at once. top_p adds a sort's, whose indices are int64.
_LOGIT_COPIES, _TOP_P_COPIES = 4, 3
# Assumed, in times the traffic of the dense weights: 4 bits are read, and then written and read as 16.
_DEQUANTIZING_COST = 2.25
# Assumed likewise: launching each kernel from the host, and gathering every block for every token.
_EAGER_COST, _GATHERING_COST = 4.0, 20.0


@dataclass(frozen=True)
class SamplingWorkload:
    """What one rank samples for an update, with every completion at its longest."""

    sequences: int
    group: int
    """How many of them have one prompt."""
    prompt_tokens: int
    completion_tokens: int
    has_top_p: bool = False
    held_out: int = 0
    """The rank's prompts in an evaluation, each of which gets one completion."""

    @property
    def longest(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def prompts(self, rows: int) -> int:
        """The prompts among so many sequences. Rows that an update has no use for serve the evaluation."""
        return math.ceil(min(rows, self.sequences) / self.group) + max(0, rows - self.sequences)


def share_of_rollouts(prompts: int, generations: int, ranks: int) -> tuple[int, int]:
    """A rank's sequences, and how many have one prompt. A group stays together unless ranks would then idle."""
    if prompts < ranks:
        return math.ceil(prompts * generations / ranks), max(1, generations // ranks)
    return generations * math.ceil(prompts / ranks), generations


@dataclass(frozen=True)
class SamplingPlan:
    """One way to sample, with its estimated peak memory. The decoder is held to its limits."""

    work: SamplingWorkload
    replica: ReplicaForm | None
    rows: int
    """The sequences that run at once."""
    pass_tokens: int
    cached_tokens: int
    graph_bytes: int
    """Once the CUDA graphs' pool has more, it is made anew."""
    step_cost: float
    """A decode step's assumed time, in readings of the dense weights."""
    estimate: MemoryEstimate
    fits: bool

    @property
    def rounds(self) -> int:
        """How often the rows are filled in an update."""
        return math.ceil(self.work.sequences / self.rows)

    @property
    def cost(self) -> float:
        return self.rounds * self.step_cost

    @property
    def description(self) -> str:
        held = f"a {self.replica} replica" if self.replica else "the model that trains"
        rows = min(self.rows, self.work.sequences)
        return f"sampling {rows} of a rank's {self.work.sequences} sequences at once from {held}"


@dataclass(frozen=True)
class SamplingPlanner:
    """Chooses how to sample beside what a training plan leaves on the device."""

    sizes: ModelSizes
    setup: ParallelSetup
    choices: MemoryOptions
    work: SamplingWorkload

    def fastest_plan(self, usable: float) -> SamplingPlan:
        """Return the fastest plan within `usable` bytes or, if not even one sequence fits, the smallest."""
        decoding = self.sizes.decoding
        forms: list[ReplicaForm | None] = ["dense", "stored"] * (decoding.is_paged and decoding.can_replicate)
        resident = bytes_between_updates(self.sizes, self.setup, self.choices)
        plans = [self._largest_batch(form, resident, usable) for form in (*forms, None)]
        fitting = [plan for plan in plans if plan.fits]
        if not fitting:
            return min(plans, key=lambda plan: plan.estimate.total)
        return min(fitting, key=lambda plan: plan.cost)

    def _largest_batch(self, form: ReplicaForm | None, resident: BytesByPart, usable: float) -> SamplingPlan:
        work = self.work
        most = min(MAX_CPU_BATCH if self.setup.on_cpu else MAX_GPU_BATCH, max(work.sequences, work.held_out))
        if find_batching_obstacle(self.sizes.decoding.config, work.longest):
            most = 1
        if (plan := self._plan(form, most, resident, usable)).fits:
            return plan
        rows = bisect.bisect_left(
            range(1, most), True, key=lambda rows: not self._plan(form, rows, resident, usable).fits
        )
        return self._plan(form, max(1, rows), resident, usable)

    def _plan(
        self, form: ReplicaForm | None, rows: int, resident: BytesByPart, usable: float
    ) -> SamplingPlan:
        sizes, work, decoding = self.sizes, self.work, self.sizes.decoding
        if decoding.is_paged:
            # A prompt's full pages stand once. Its last one is copied for each completion, whose end has no keys.
            own = pages_for(min(work.prompt_tokens, PAGE_TOKENS - 1) + work.completion_tokens - 1)
            pages = work.prompts(rows) * (work.prompt_tokens // PAGE_TOKENS) + rows * own
            cached, pass_tokens = pages * PAGE_TOKENS, _PREFILL_TOKENS
        else:
            cached = rows * (work.longest + decoding.state_bytes // decoding.token_bytes)
            pass_tokens = rows * work.prompt_tokens
        cache = (cached + PAGE_TOKENS) * decoding.token_bytes
        logits = 4 * rows * sizes.vocabulary
        in_step = sum(self._bytes_in_pass(form, rows).values()) + self._gathered_keys(rows) + 3 * logits // 2
        # A replica's step lives in the graphs' pool, which may pass its limit by one more. They keep the logits too.
        has_graphs = form is not None and not self.setup.on_cpu
        held = {
            "replica": self._replica_bytes(form),
            # It grows a block at a time, and that block stands twice.
            "kv_cache": cache + cache // len(sizes.blocks),
            "cuda_graphs": (2 * in_step + logits) * has_graphs,
        }
        copies = _LOGIT_COPIES + _TOP_P_COPIES * work.has_top_p
        moments = {
            "building the replica": {"replica": self._building_bytes(form)},
            "reading the prompts": held | self._bytes_in_prefill(form, pass_tokens) | {"logits": 2 * logits},
            "a decode step": held | {"activations": in_step * (not has_graphs)},
            "picking tokens": held | {"logits": copies * logits},
        }
        moment = max(moments, key=lambda name: sum(moments[name].values()))
        added = dict.fromkeys((*held, "logits"), 0) | moments[moment]
        parts = {name: resident.get(name, 0) + added.get(name, 0) for name in resident | added}
        estimate = MemoryEstimate(parts, moment, 0, 0)
        return SamplingPlan(
            self.work,
            form,
            rows,
            pass_tokens,
            cached,
            in_step,
            self._step_cost(form),
            estimate,
            fits=estimate.total <= usable,
        )

    @property
    def _table_bytes(self) -> int:
        return self.sizes.vocabulary * self.sizes.width * self.sizes.compute_bytes

    def _replica_bytes(self, form: ReplicaForm | None) -> int:
        """A replica shares what it can with the model that trains, and of a sharded one nothing."""
        sizes, is_sharded = self.sizes, self.setup.traits.shards_weights
        if form is None:
            return 0
        # Fused layers' adapters are block-diagonal, which makes them up to twice as large.
        adapters = 0 if sizes.is_full_finetune else 2 * sizes.trainable * sizes.compute_bytes
        if form == "stored":
            return adapters + is_sharded * sum(unit.base_bytes + unit.scale_bytes for unit in sizes.units)
        # The LM head is copied even if it is tied. The embedding is as it is stored, in a full fine-tune as float32.
        shared = bool(sizes.embeddings) * self._table_bytes
        embedding = self._table_bytes * (4 // sizes.compute_bytes if sizes.is_full_finetune else 1)
        return adapters + sizes.decoding.dense_bytes - shared + is_sharded * embedding

    def _building_bytes(self, form: ReplicaForm | None) -> int:
        """The most of a replica while it is built, when what is joined from parts stands twice."""
        sizes, table = self.sizes, self._table_bytes
        is_gathered = form is not None and self.setup.traits.shards_weights
        # The tables come first, and a sharded one in slices.
        tables = is_gathered * (2 + bool(sizes.embeddings) + (form == "dense")) * table
        # A dense one keeps the gathered LM head until its end, and joins the layers that share an input.
        layers = (form == "dense") * (is_gathered * table + 2 * sizes.dense_layer_bytes)
        return max(tables, self._replica_bytes(form) + layers)

    def _bytes_in_pass(self, form: ReplicaForm | None, tokens: int) -> BytesByPart:
        """What one block holds in a pass with no gradient, attention's keys aside."""
        sizes, setup, choices = self.sizes, self.setup, self.choices
        # The MLP's projections stand twice while they are joined, which is twice what its backward pass adds.
        parts = {"activations": tokens * 2 * max(token.working for token in sizes.tokens)}
        if form != "dense":
            parts["dequantized"] = max(sizes.dense_layer_bytes, sizes.dense_expert_bytes)
        if form is None and not choices.keep_gathered:
            slices = min(self._table_bytes, 2 * SLICE_ELEMENTS * sizes.compute_bytes)
            parts["gathered_blocks"] = max(
                live_unsharded_bytes(sizes, setup, choices, at_head=at_head) for at_head in (False, True)
            )
            parts["gathered_blocks"] += shards_vocabulary(sizes, setup, choices) * slices
        return parts

    def _bytes_in_prefill(self, form: ReplicaForm | None, pass_tokens: int) -> BytesByPart:
        """After a tool's result, a prompt may be nearly the longest sequence."""
        sizes, longest = self.sizes, self.work.longest
        tokens = min(pass_tokens, max(self.work.sequences, self.work.held_out) * longest)
        keys = sizes.decoding.token_bytes // len(sizes.blocks) + sizes.decoding.expanded_bytes
        parts = self._bytes_in_pass(form, tokens)
        parts["activations"] += longest * (keys + tokens * sizes.compute_bytes)
        parts["activations"] += sizes.tower.working_bytes + tokens * sizes.tower.bytes_per_token
        return parts

    def _gathered_keys(self, rows: int) -> int:
        """What attention copies of one block's cache in a decode step, if there is no Triton."""
        sizes, pages = self.sizes, pages_for(self.work.longest)
        if sizes.decoding.is_paged:
            rows = min(rows, rows_gathered_together(pages, on_cpu=self.setup.on_cpu))
        return rows * pages * PAGE_TOKENS * sizes.decoding.token_bytes // len(sizes.blocks)

    def _step_cost(self, form: ReplicaForm | None) -> float:
        if form is None:
            is_gathered = self.setup.shard_degree > 1 and not self.choices.keep_gathered
            return _GATHERING_COST if is_gathered or self.setup.offload else _EAGER_COST
        return _DEQUANTIZING_COST if form == "stored" and self.sizes.dense_layer_bytes else 1.0
