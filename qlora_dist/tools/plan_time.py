"""The time that `plan` estimates: an update's FLOPs and a decode step's bytes, over assumed rates."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from qlora_dist.config.settings import Settings
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.distributed.speeds import measure_matmul_flops
from qlora_dist.kernels.layers import matmul
from qlora_dist.memory.network import count_exchanges, count_gathers, count_replica_reductions
from qlora_dist.memory.planner import DataLengths, Hardware, MemoryPlan
from qlora_dist.memory.sampling import SamplingPlan
from qlora_dist.memory.sizes import ModelSizes, UpdateTokens, count_flops
from qlora_dist.training.schedule import Intervals

SAMPLED_ROWS = 64


class _GPUClass(NamedTuple):
    """Common GPUs with up to so many GiB, by the makers' data sheets."""

    gib: float
    tflops: tuple[float, float]
    """Dense, in 16 bits."""
    bandwidth: tuple[float, float]
    """Of the memory, in GB/s."""
    names: str


_GPU_CLASSES = (
    _GPUClass(17, (65, 125), (320, 900), "a T4 to a V100"),
    _GPUClass(33, (70, 210), (936, 1792), "an RTX 3090 to an RTX 5090"),
    _GPUClass(49, (150, 362), (696, 864), "an A40 to an L40S"),
    _GPUClass(math.inf, (312, 989), (1935, 3350), "an A100 to an H100"),
)
# The MFU that a whole run reaches. A CPU's is measured, and a GPU's is assumed.
_CPU_MFU_RANGE = (0.3, 0.75)
_GPU_MFU_RANGE = (0.2, 0.5)
# Assumed: the share of a GPU's bandwidth that decoding reaches, and the GB/s that a node's CPU ranks have together.
_GPU_BANDWIDTH_SHARE = (0.4, 0.8)
_CPU_BANDWIDTH = (5, 50)


@dataclass(frozen=True)
class TimeEstimate:
    """The least and the most seconds that the updates may take."""

    updates: int | None
    seconds: tuple[float, float] | None
    seconds_per_update: tuple[float, float]
    assumptions: list[str]
    sampling_seconds_per_update: tuple[float, float] | None = None
    """The part of an update that is sampling."""


class Rate(NamedTuple):
    """What a rank may get done in a second, and the assumption behind that."""

    fast: float
    slow: float
    assumption: str


class DataSample(NamedTuple):
    store: TokenizedDataset
    scale: float
    """How many times as many the run has."""
    teacher_extra_tokens: int = 0
    """As in `TeacherSizes`."""


def flop_rate(hardware: Hardware, dtype: str, gpu_tflops: float | None) -> Rate:
    if hardware.on_cpu:
        low_mfu, high_mfu = _CPU_MFU_RANGE
        slow = fast = measure_matmul_flops(Ranks.alone(), matmul, getattr(torch, dtype)) / hardware.ranks
        words = (
            f"each rank multiplies at the {fast / 1e9:,.0f} GFLOP/s just measured here, at an MFU of"
            f" {low_mfu:.0%} to {high_mfu:.0%}"
        )
    else:
        low_mfu, high_mfu = _GPU_MFU_RANGE
        _, (slow, fast), _, gpus = _gpu_class(hardware)
        peak = (
            f"{gpu_tflops:g} TFLOP/s"
            if gpu_tflops
            else f"{slow} to {fast} TFLOP/s ({gpus}; --gpu_tflops narrows it)"
        )
        slow, fast = 1e12 * (gpu_tflops or slow), 1e12 * (gpu_tflops or fast)
        words = f"each GPU does {peak} at an MFU of {low_mfu:.0%} to {high_mfu:.0%}, which no real GPU has confirmed"
    return Rate(high_mfu * fast, low_mfu * slow, words)


def _byte_rate(hardware: Hardware) -> Rate:
    if hardware.on_cpu:
        slow, fast = _CPU_BANDWIDTH
        each = 1e9 / hardware.ranks_per_node
        return Rate(
            fast * each, slow * each, f"the ranks together read {slow} to {fast} GB/s, which isn't measured"
        )
    (low, high), (least, most) = _GPU_BANDWIDTH_SHARE, _gpu_class(hardware).bandwidth
    words = (
        f"each GPU reads at {low:.0%} to {high:.0%} of {least:,} to {most:,} GB/s, which none has confirmed"
    )
    return Rate(1e9 * high * most, 1e9 * low * least, words)


def _gpu_class(hardware: Hardware) -> _GPUClass:
    return next(it for it in _GPU_CLASSES if hardware.memory <= it.gib * 2**30)


def estimate_time(
    settings: Settings,
    sizes: ModelSizes,
    plan: MemoryPlan,
    work: UpdateTokens,
    hardware: Hardware,
    rate: Rate,
    link_gb_per_s: float | None,
    retained: UpdateTokens | None = None,
) -> TimeEstimate:
    """Divide an update's work by the highest and the lowest rates that the hardware may reach."""
    terms = [work, retained] if retained else [work]
    flops = sum(count_flops(sizes, it, plan.choices.checkpointed_blocks) for it in terms) / hardware.ranks
    teacher = plan.setup.teacher if retained or settings.objective.has_teacher else None
    teachers = teacher.count_flops(terms[-1]) / hardware.ranks if teacher else 0
    flops += teachers
    moved = [_gigabytes_moved(sizes, plan, it, hardware) for it in terms]
    gathered, exchanged = sum(it[0] for it in moved), sum(it[1] for it in moved)
    link = link_gb_per_s or math.inf
    least, most = (max(flops / it, gathered / link) + exchanged / link for it in (rate.fast, rate.slow))
    update, sampling = (least, most), None
    assumptions = [rate.assumption, *filter(None, (it.assumption for it in terms))]
    if retained:
        assumptions.append(
            f"an update has {retained.tokens:,.0f} retained tokens, which the reference reads too"
        )
    elif teacher:
        assumptions.append(f"the teacher's forward pass is {teachers / flops:.0%} of training's FLOPs")
    if own := plan.sampling:
        reading, iterations = _byte_rate(hardware), settings.grpo.num_iterations
        prompt = max(1, work.length - own.work.completion_tokens)
        sampling = (
            _sampling_seconds(sizes, own, prompt, rate.fast, reading.fast) / iterations,
            _sampling_seconds(sizes, own, prompt, rate.slow, reading.slow) / iterations,
        )
        update = (update[0] + sampling[0], update[1] + sampling[1])
        assumptions += [
            f"every completion has {own.work.completion_tokens:,} tokens and is trained on, so a rank takes"
            f" {own.rounds * own.work.completion_tokens:,} decode steps for a batch",
            f"a decode step costs as much as reading the KV cache once and the dense weights {own.step_cost:g} time(s),"
            f" and {reading.assumption}",
        ]
        assumptions += ["rewards and tools take no time"] * settings.objective.has_rewards
    whole = (update[0] * work.updates, update[1] * work.updates) if work.updates else None
    assumptions += _network_assumptions(gathered, exchanged, link_gb_per_s) if hardware.ranks > 1 else []
    assumptions.append("loading, evaluating, saving and any offloading come on top")
    return TimeEstimate(work.updates, whole, update, assumptions, sampling)


def _gigabytes_moved(
    sizes: ModelSizes, plan: MemoryPlan, work: UpdateTokens, hardware: Hardware
) -> tuple[float, float]:
    """What a rank gathers in an update, and what it exchanges for sequence parallelism."""
    tokens = work.tokens / hardware.ranks
    micro_batches = math.ceil(tokens / plan.choices.micro_batch_tokens)
    gathered = count_gathers(sizes, plan, tokens, micro_batches).size
    gathered += count_replica_reductions(sizes, plan, micro_batches, hardware.ranks_per_node).size
    return gathered / 1e9, count_exchanges(sizes, plan, tokens, micro_batches).size / 1e9


def _network_assumptions(gathered: float, exchanged: float, link_gb_per_s: float | None) -> list[str]:
    moves = [f"gathers {gathered:,.3g} GB beside its arithmetic"] if gathered else []
    moves += [f"exchanges {exchanged:,.3g} GB for sequence parallelism"] if exchanged else []
    if not moves:
        return ["the ranks never wait for the network"]
    speed = (
        f"at {link_gb_per_s:g} GB/s with no latency"
        if link_gb_per_s
        else "in no time (--link_gb_per_s gives the rate that a run logs)"
    )
    return [
        f"in an update each rank {' and '.join(moves)}, {speed}",
        "the layout is that for a fast network; a run measures its own, and may take hsdp or longer micro-batches",
    ]


def _sampling_seconds(
    sizes: ModelSizes, plan: SamplingPlan, prompt: float, flops_per_second: float, bytes_per_second: float
) -> float:
    """A rank's time for one batch. A decode step is bound by the memory or by the arithmetic, whichever is slower."""
    work = plan.work
    weights = sizes.active_block_weights + sizes.vocabulary * sizes.width
    rows = work.sequences / plan.rounds
    keys = rows * (prompt + work.completion_tokens / 2) * sizes.decoding.token_bytes
    # Between them, a batch's tokens may use every expert.
    read = plan.step_cost * min(sizes.decoding.dense_bytes, rows * weights * sizes.compute_bytes) + keys
    step = max(read / bytes_per_second, 2 * weights * rows / flops_per_second)
    prompts = work.prompts(work.sequences) if sizes.decoding.is_paged else work.sequences
    prefill = 2 * sizes.active_block_weights * prompts * prompt / flops_per_second
    return prefill + plan.rounds * work.completion_tokens * step


def _prompt_updates(
    settings: Settings, examples: DataSample | None, prompts: int
) -> tuple[int | None, str | None]:
    """How many updates a run on prompts has, and what is assumed of them."""
    if not examples:
        fixed = settings.optimizer.max_steps if settings.optimizer.max_steps > 0 else None
        return fixed, "every prompt fills the rest of --max_length; a local --dataset tells more"
    batches = math.ceil(examples.scale * len(examples.store) / prompts)
    assumption = None if examples.scale == 1 else f"the first {SAMPLED_ROWS} rows of each source are typical"
    return Intervals.of(settings, batches, has_eval=False).total_steps, assumption


def _distilled_tokens(
    settings: Settings, examples: DataSample | None, lengths: DataLengths, ranks: int, *, shares: bool
) -> UpdateTokens:
    """An update of distillation in which every sampled answer has its full length."""
    rows, lmbda = settings.batch.update_size(ranks), settings.distill.lmbda
    updates, assumption = _prompt_updates(settings, examples, rows)
    given = float(examples.store.answer_lengths.mean()) if examples else lengths.longest
    answer = lmbda * lengths.completion + (1 - lmbda) * given
    length = min(lengths.longest, float(examples.store.lengths.mean()) + answer if examples else math.inf)
    if not examples and lmbda < 1:
        assumption = (
            "every example fills --max_length, and the data's are all answer; a local --dataset tells more"
        )
    saved = max(0, rows - ranks) * lengths.prefix if shares else 0
    return UpdateTokens(max(length, rows * length - saved), rows * answer, length, updates, assumption)


def _rollout_tokens(
    settings: Settings, examples: DataSample | None, lengths: DataLengths, prompts: int, *, shares: bool
) -> UpdateTokens:
    """An update of GRPO in which every completion has its full length."""
    grpo, length = settings.grpo, lengths.mean or lengths.longest
    updates, assumption = _prompt_updates(settings, examples, prompts)
    completions = prompts * grpo.num_generations
    sampled = completions * lengths.completion
    tokens = sampled + (prompts if shares else completions) * (length - lengths.completion)
    # The reference scores each batch once.
    reference = bool(settings.objective.beta) / grpo.num_iterations
    return UpdateTokens(tokens, sampled, length, updates, assumption, reference)


def average_update_tokens(
    settings: Settings, examples: DataSample | None, lengths: DataLengths, ranks: int, *, shares: bool
) -> UpdateTokens:
    size = settings.batch.update_size(ranks)
    if settings.objective.has_teacher:
        return _distilled_tokens(settings, examples, lengths, ranks, shares=shares)
    if settings.objective.samples:
        return _rollout_tokens(settings, examples, lengths, size, shares=shares)
    fixed = settings.optimizer.max_steps if settings.optimizer.max_steps > 0 else None
    if examples is None:
        full = "every example fills --max_length and is all supervised; a local --dataset tells more"
        tokens = size * lengths.row * (2 if lengths.pair else 1)
        return UpdateTokens(
            tokens, tokens, lengths.row, fixed, full, _extra_forward_passes(settings, epochs=1)
        )
    store, scale = examples.store, examples.scale
    groups = int((~store.continues).sum())
    rows = scale * (store.lengths.sum() / lengths.row if settings.data.packing else groups)
    per_epoch = math.ceil(rows / size)
    share = scale / per_epoch  # Of the store, in one update.
    saved = max(0, share * len(store) - ranks) * lengths.prefix if shares else 0
    if store.has_pairs and shares:
        prompts = (store.lengths - store.supervised)[::2] - lengths.prefix
        saved += share * max(0, prompts.sum())
    updates = Intervals.of(settings, per_epoch, has_eval=False).total_steps
    return UpdateTokens(
        extra_forward_passes=_extra_forward_passes(settings, updates / per_epoch),
        tokens=float(max(share * store.lengths.sum() - saved, store.lengths.mean())),
        supervised=float(share * store.supervised.sum()),
        length=float(store.lengths.mean()),
        updates=updates,
        image_tokens=share * _vision_encoder_tokens(store, settings, updates / per_epoch),
        assumption=None if scale == 1 else f"the first {SAMPLED_ROWS} rows of each source are typical",
    )


def _vision_encoder_tokens(store: TokenizedDataset, settings: Settings, epochs: float) -> float:
    """Count the image tokens that are encoded in one epoch. A frozen encoder's outputs are cached."""
    tokens = sum(image.tokens for image in store.image_store.values())
    return tokens if settings.adapter.train_vision else tokens / max(1, epochs)


def _extra_forward_passes(settings: Settings, epochs: float) -> float:
    has_baseline = "kto" in settings.objective.losses
    return settings.objective.needs_reference * (1 + has_baseline) / max(1, epochs) + has_baseline
