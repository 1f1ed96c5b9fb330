"""Chooses the kernels at start-up: each must equal the reference implementation, or it is switched off.

They are compared on a small copy of the model: in float32 on the CPU, which shows the least difference in the
arithmetic, and then on the run's own device and in its dtype, which tries the very kernels that will train. A GPU's
kernels have other code for each size, so each is also tried alone at the model's own sizes. What Triton compiles then
is what training uses.
"""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.checks.compare import relative_l2_error
from qlora_dist.engine.checks.small_model import CPU, PROBE_EXAMPLES, TinyModelCopy
from qlora_dist.errors import ExplainedError, InputError
from qlora_dist.generation.decode import make_scheduler
from qlora_dist.generation.sampling import Request, force_token
from qlora_dist.generation.scheduler import DecodingPlan
from qlora_dist.kernels import registry as ops
from qlora_dist.kernels.attention import NO_PARENT, AttentionOptions, Segments
from qlora_dist.kernels.fast_attention import FLEX_MIN_TOKENS
from qlora_dist.kernels.head import LMHeadOptions, cross_entropy_in_place
from qlora_dist.kernels.layers import Activation
from qlora_dist.kernels.registry import (
    COST_WITHOUT_KERNEL,
    KERNELS_NEEDING_PACKING,
    LIGER_KERNELS,
    Kernel,
    Kernels,
    unavailable_triton_kernels,
)
from qlora_dist.memory.step_plan import GenerationLimits
from qlora_dist.models.attention import find_recurrent_layers, find_unpackable_layers, has_recurrent_kernels
from qlora_dist.models.patching import (
    GEMMA_NORM_CLASSES,
    LLAMA_BLOCK_CLASSES,
    mlp_activation,
    usable_liger_kernels,
)
from qlora_dist.models.skeleton import attention_head_shapes, find_fused_experts, layer_configs
from qlora_dist.runtime.device import Device

logger = logging.getLogger(__name__)

_CASE_TOKENS = 3
_NORM_EPS = 1e-5
# Liger's plain norm has a second kernel for this many rows of at most this width, as a norm of each head gets.
_MANY_ROWS, _NARROW = 2**15, 256
_UNSHARED_PARENTS = (NO_PARENT,) * 4
_TREE_PARENTS = (NO_PARENT, 0, 1, 0)

_NO_KERNELS: Kernels = frozenset()
_FLOAT32_TOLERANCE = 1e-4
# Relative errors that rounding alone explains on a device. A GPU's float32 may be TF32, which rounds as float16 does.
_DEVICE_TOLERANCE = {torch.float32: 5e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_LORA_KERNELS = {Kernel.LORA, Kernel.MLP, Kernel.PROJECTIONS, Kernel.LIGER_GATE, Kernel.LIGER_ROTARY}
_FAST_PATH = "the fast path"
_DEVICE = "the device"
_MODEL = "the model"
_SMALL_COPY = "a small copy of the model"

Errors = dict[str, float]


def choose_kernels(
    copy: TinyModelCopy, ranks: Ranks, dtype: torch.dtype, bare: PreTrainedModel, *, hides_adapters: bool
) -> Kernels:
    """Return the kernels that pass on every rank. Log what is switched off, and what that costs."""
    device = ranks.device
    kernels, unfit = (
        _candidate_kernels(bare, ranks, hides_adapters)
        if copy.source.settings.fast_path
        else (_NO_KERNELS, {})
    )
    # Each GPU is tried, and each node's CPU once.
    own = (
        find_kernel_faults(copy, kernels, device, dtype) if ranks.local_rank == 0 or not device.is_cpu else {}
    )
    if not device.is_cpu and not own.keys() & {_MODEL, _DEVICE, _FAST_PATH, Kernel.PACKING}:
        own |= _find_faults_at_real_size(bare, kernels - own.keys(), device, dtype)
    if ranks.rank == 0 and ranks.world_size > 1 and not own.keys() & {_MODEL, _FAST_PATH, Kernel.HEAD}:
        own |= _check_vocabulary_sharding(copy, kernels - own.keys())
    faults: dict[str, str] = {}
    for rank, (host, found) in enumerate(ranks.gather((ranks.host, own))):
        for part, fault in found.items():
            faults.setdefault(
                part, fault + ("" if device.is_cpu and not rank else f" (rank {rank} on {host})")
            )
    if _MODEL in faults:
        raise InputError(
            f"This {bare.config.model_type} model can't be used as asked: {faults[_MODEL]}.",
            "Give a causal language model that takes text alone, or change the flag that this names.",
        )
    if _DEVICE in faults:
        raise ExplainedError(
            f"The device fails the start-up check: {faults[_DEVICE]}.",
            "Run `qlora-dist doctor` there. Use another node, or a torch and a bitsandbytes built for this device.",
        )
    if _FAST_PATH in faults:
        logger.warning(
            "Using the reference implementation, which is slower and holds every token's logits in memory."
            f" The fast path doesn't fit this model: {faults[_FAST_PATH]}."
        )
        return _NO_KERNELS
    kernels -= {*faults, *(KERNELS_NEEDING_PACKING if Kernel.PACKING in faults else ())}
    for kernel in Kernel:
        if kernel in faults:
            logger.warning(
                f"Switched off {kernel}, on all ranks: {faults[kernel]}. {COST_WITHOUT_KERNEL[kernel]}."
                " The rest of the fast path stays on."
            )
    for reason in dict.fromkeys(unfit.values()) if Kernel.PACKING not in faults else ():
        missing = [kernel for kernel in Kernel if unfit.get(kernel) == reason]
        costs = ". ".join(dict.fromkeys(COST_WITHOUT_KERNEL[kernel] for kernel in missing))
        logger.info(f"Running without {', '.join(missing)}: {reason}. {costs}.")
    return kernels


def _candidate_kernels(
    bare: PreTrainedModel, ranks: Ranks, hides_adapters: bool
) -> tuple[Kernels, dict[Kernel, str]]:
    """Return the kernels that are worth trying, and why some that the model could use aren't among them."""
    device = ranks.device
    needless = set(_LORA_KERNELS if hides_adapters else ())
    needless |= set() if device.has_varlen_attention else {Kernel.VARLEN_ATTENTION}
    needless |= {Kernel.RECURRENT} if device.is_cpu else {Kernel.BLOCKWISE_ATTENTION, Kernel.STREAMED_HEAD}
    needless |= LIGER_KERNELS - usable_liger_kernels(bare) if device.type == "cuda" else LIGER_KERNELS
    caps_scores = getattr(bare.config.get_text_config(), "attn_logit_softcapping", None)
    needless |= set() if caps_scores and device.has_varlen_attention else {Kernel.FLEX_ATTENTION}
    needless |= set() if find_fused_experts(bare) else {Kernel.EXPERTS}
    needless |= set() if find_recurrent_layers(bare) else {Kernel.RECURRENT}
    needless |= {Kernel.DIVIDED_VOCABULARY} if hides_adapters else set()
    unfit = {}
    if find_unpackable_layers(bare) and hides_adapters:
        needless |= KERNELS_NEEDING_PACKING
        unfit[Kernel.PACKING] = (
            "some layers take the examples apart, and fsdp1 can run a layer only once in a pass"
        )
    elif find_unpackable_layers(bare):
        unfit[Kernel.PREFIX_TREE] = "some of this model's layers need each example whole"
    if Kernel.RECURRENT not in needless and not has_recurrent_kernels():
        unfit[Kernel.RECURRENT] = "they need causal-conv1d, and flash-linear-attention or mamba-ssm"
    for obstacles in ranks.gather(unavailable_triton_kernels()) if device.type == "cuda" else ():
        unfit |= {kernel: reason for kernel, reason in obstacles.items() if kernel not in needless}
    return frozenset(Kernel) - needless - set(unfit), unfit


def find_kernel_faults(
    copy: TinyModelCopy, kernels: Kernels, device: Device, dtype: torch.dtype
) -> dict[str, str]:
    """Return what is wrong on the small copy, by the name of each kernel or other part that must go."""
    if not kernels and device.is_cpu:
        return {}
    copy = copy.with_runnable_heads()
    try:
        copy.run_reference_path()
    except Exception as error:
        logger.debug("The small copy fails in the reference implementation:", exc_info=True)
        return _explain_reference_failure(copy, error) if kernels else {}
    comparison = _KernelComparison(copy, device, dtype)
    faults: dict[str, str] = {}
    is_suspect = not kernels or comparison.find_fault(kernels)
    # Packed attention is causal, so a model that agrees with it is too. A model's own attention need not be.
    if (is_suspect or copy.has_eager_attention()) and copy.attends_to_future_tokens():
        return {_MODEL: "its tokens see the ones after them"}
    if is_suspect:
        if not device.is_cpu and (fault := comparison.find_device_fault()):
            return {_DEVICE: f"even in the reference implementation, {fault}"}
        faults = _isolate_faulty_kernels(comparison.find_fault, kernels)
    left = _NO_KERNELS if Kernel.PACKING in faults else kernels - set(faults)
    if Kernel.RECURRENT in left and copy.leaks_between_examples(left, device, dtype):
        faults[Kernel.RECURRENT] = "on a small copy of the model one example changes the next"
    return faults


def _check_vocabulary_sharding(copy: TinyModelCopy, kernels: Kernels) -> dict[str, str]:
    """Try a sharded vocabulary, which fails in a model that reads the embedding matrix by itself."""
    if Kernel.DIVIDED_VOCABULARY not in kernels:
        return {}
    kernels -= KERNELS_NEEDING_PACKING if Kernel.PACKING not in kernels else frozenset()
    copy = copy.with_runnable_heads()
    divided = dataclasses.replace(copy, shards_vocabulary=True)
    fault = _fault_or_exception(
        lambda: _describe_excess_error(
            {"loss": relative_l2_error(divided.measure(kernels)[0], copy.expected[0])}, _FLOAT32_TOLERANCE
        )
    )
    return {Kernel.DIVIDED_VOCABULARY: fault} if fault else {}


def _explain_reference_failure(copy: TinyModelCopy, error: Exception) -> dict[str, str]:
    """Blame the model if something shows that the real one would fail too. Otherwise it may be the shrinking."""
    if copy.quantization != "none" and not _fault_or_exception(
        dataclasses.replace(copy, quantization="none").run_reference_path
    ):
        return {_MODEL: f"it runs only with --quantization none; quantised, {_describe_run_failure(error)}"}
    if copy.needs_more_than_text():
        return {_MODEL: f"without images or sound, {_describe_run_failure(error)}"}
    return {_FAST_PATH: _describe_run_failure(error)}


def find_kv_cache_fault(copy: TinyModelCopy, kernels: Kernels, *, is_paged: bool = False) -> str | None:
    """Describe how batched decoding with a KV cache differs from running each whole text. None if it doesn't."""
    copy = copy.with_runnable_heads()
    try:
        copy.run_reference_path()
        plain = copy.build(_NO_KERNELS)
    except Exception:
        # Such a model runs the reference implementation, whose KV cache is transformers' own.
        logger.debug("There is no small copy to try the KV cache on:", exc_info=True)
        return None

    @torch.no_grad()
    def errors() -> Errors:
        scorer = copy.build(kernels) if kernels else plain
        prompts = [example.input_ids.tolist() for example in PROBE_EXAMPLES]
        # Padding that leaks into the first tokens is forgotten by the end of a long prompt.
        prompts.append(prompts[0][-4:])
        seen: list[Tensor] = []

        def force(logits: Tensor, so_far: Sequence[int]) -> Tensor:
            seen.extend([logits] * (len(so_far) == 2))
            return force_token(logits, 5 + len(so_far))

        limit = GenerationLimits(len(prompts), pass_tokens=2**16, cached_tokens=2**16)
        scheduler = make_scheduler(
            scorer, DecodingPlan("paged" if is_paged else "padded", limit, ()), CPU.torch
        )
        # Longest first, which is the order of a paged batch.
        for prompt in (prompts := sorted(prompts, key=len, reverse=True)):
            scheduler.add(Request(prompt, 3, logits_processor=force))
        while scheduler.has_work:
            scheduler.step()
        expected = torch.cat(
            [plain.model(input_ids=torch.tensor([[*it, 5, 6]])).logits[:, -1] for it in prompts]
        )
        return {"prediction": relative_l2_error(torch.stack(seen), expected)}

    return _fault_or_exception(lambda: _describe_excess_error(errors(), _FLOAT32_TOLERANCE))


class _KernelComparison:
    """Compares sets of kernels on the small copy with the reference implementation in float32 on the CPU."""

    def __init__(self, copy: TinyModelCopy, device: Device, dtype: torch.dtype) -> None:
        self._copy = copy
        self._device = device
        self._dtype = dtype

    def find_fault(self, kernels: Kernels) -> str | None:
        """Describe how the fast path disagrees when it uses `kernels`. None if it agrees."""
        fault = _fault_or_exception(
            lambda: _describe_excess_error(
                self._measure_errors(kernels, CPU, torch.float32), _FLOAT32_TOLERANCE
            )
        )
        if fault or (self._device.is_cpu and self._dtype == torch.float32):
            return fault
        return _fault_or_exception(lambda: self._fault_beyond_rounding(kernels, margin=1))

    def find_device_fault(self) -> str | None:
        """Describe clearly wrong numbers from the device. An exception is the small copy's own, or will come again."""
        try:
            return self._fault_beyond_rounding(_NO_KERNELS, margin=3)
        except Exception:
            logger.debug("The small copy fails on the device:", exc_info=True)
            return None

    def _fault_beyond_rounding(self, kernels: Kernels, margin: int) -> str | None:
        errors = self._measure_errors(kernels, self._device, self._dtype)
        if not _describe_excess_error(errors, margin * _DEVICE_TOLERANCE[self._dtype]):
            return None
        fault = _describe_excess_error(errors, margin * 2 * self._rounding_error)
        return fault and f"in {str(self._dtype).removeprefix('torch.')} on {self._device.name}, {fault}"

    @functools.cached_property
    def _rounding_error(self) -> float:
        """The reference implementation's own error in the run's dtype, since some models round worse than most."""
        return max(self._measure_errors(_NO_KERNELS, CPU, self._dtype).values())

    def _measure_errors(self, kernels: Kernels, device: Device, dtype: torch.dtype) -> Errors:
        log_probs, grads = self._copy.measure(kernels, device, dtype)
        expected_log_probs, expected_grads = self._copy.expected
        # In 16 bits, rounding may send a token to another expert, and its gradient with it.
        names = [name for name in grads if dtype == torch.float32 or ".experts." not in name] or list(grads)
        found, expected = (
            torch.cat([it[name].flatten() for name in names]) for it in (grads, expected_grads)
        )
        return {
            "loss": relative_l2_error(log_probs, expected_log_probs),
            "gradient": relative_l2_error(found, expected),
        }


def _isolate_faulty_kernels(find_fault: Callable[[Kernels], str | None], kernels: Kernels) -> dict[str, str]:
    """Find which of `kernels` fail: start from none, and add each one that does no harm."""
    passed = _NO_KERNELS
    faults: dict[str, str] = {}
    for kernel in Kernel:
        if kernel not in kernels or (kernel in KERNELS_NEEDING_PACKING and Kernel.PACKING in faults):
            continue
        if fault := find_fault(passed | {kernel}):
            faults[kernel] = fault
        else:
            passed |= {kernel}
    return faults


def _fault_or_exception(compare: Callable[[], str | None], subject: str = _SMALL_COPY) -> str | None:
    try:
        return compare()
    except Exception as error:
        logger.debug("A start-up comparison failed:", exc_info=True)
        return _describe_run_failure(error, subject)


def _describe_excess_error(errors: Errors, tolerance: float) -> str | None:
    logger.debug(f"Relative errors of a start-up comparison: {errors}")
    name = max(errors, key=errors.__getitem__)
    return (
        f"on a small copy of the model the {name} differs by {errors[name]:.1e}"
        if errors[name] > tolerance
        else None
    )


def _describe_run_failure(error: Exception, subject: str = _SMALL_COPY) -> str:
    return f"{subject} can't run it ({type(error).__name__}: {error}".splitlines()[0] + ")"


def _find_faults_at_real_size(
    bare: PreTrainedModel, kernels: Kernels, device: Device, dtype: torch.dtype
) -> dict[str, str]:
    def compare(kernel: Kernel) -> str | None:
        pairs = compare_kernel_to_reference(kernel, bare, device.torch, dtype)
        error = max(itertools.starmap(relative_l2_error, pairs), default=0.0)
        return f"its result differs by {error:.1e}" if error > _DEVICE_TOLERANCE[dtype] else None

    faults: dict[str, str] = {}
    for kernel in filter(kernels.__contains__, KERNEL_TEST_CASES):
        if fault := _fault_or_exception(functools.partial(compare, kernel), subject="the device"):
            faults[kernel] = f"at the model's own size, {fault}"
    return faults


class KernelTestCase(NamedTuple):
    """One call of a kernel, with the shapes of its random inputs."""

    run: Callable[..., Sequence[Tensor]]
    """Given kernels and the inputs, returns outputs and gradients."""
    shapes: Sequence[tuple[int, ...]]


def compare_kernel_to_reference(
    kernel: Kernel, bare: PreTrainedModel, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield pairs of a kernel's result on `device`, and the reference implementation's in float32 on the CPU."""
    generator = torch.Generator().manual_seed(0)
    for case in KERNEL_TEST_CASES[kernel](bare):
        inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in case.shapes]
        found = case.run(frozenset({kernel}), *(it.to(device, copy=True) for it in inputs))
        expected = case.run(frozenset(), *(it.to(torch.float32, copy=True) for it in inputs))
        yield from ((one.detach().cpu(), other.detach()) for one, other in zip(found, expected, strict=True))


def _outputs_and_gradients(
    function: Callable[..., Tensor | Sequence[Tensor]], *inputs: Tensor
) -> list[Tensor]:
    leaves = [tensor.requires_grad_() for tensor in inputs]
    outputs = function(*(leaf.clone() for leaf in leaves))
    outputs = [outputs] if isinstance(outputs, Tensor) else outputs
    return [*outputs, *torch.autograd.grad([it.float().sin().sum() for it in outputs], leaves)]


def _run_attention_case(
    lengths: Sequence[int],
    parents: Sequence[int],
    options: AttentionOptions,
    kernels: Kernels,
    *inputs: Tensor,
) -> list[Tensor]:
    segments = Segments(lengths, parents, inputs[0].device)

    def attend(*states: Tensor) -> Tensor:
        query, key, value = (it.transpose(1, 2) for it in states)
        return ops.attend(query, key, value, segments, options, kernels)

    return _outputs_and_gradients(attend, *inputs)


def _varlen_attention_cases(bare: PreTrainedModel) -> Iterator[KernelTestCase]:
    lengths = [70, 130, 19, 11]
    for group, size in {
        (shape.heads // shape.key_heads, shape.size) for shape in attention_head_shapes(bare.config)
    }:
        shapes = [(1, sum(lengths), heads, size) for heads in (2 * group, 2, 2)]
        for parents, window in ((_UNSHARED_PARENTS, 33), (_TREE_PARENTS, None), (_TREE_PARENTS, 90)):
            yield KernelTestCase(
                functools.partial(
                    _run_attention_case, lengths, parents, AttentionOptions(size**-0.5, window)
                ),
                shapes,
            )


def _flex_attention_cases(bare: PreTrainedModel) -> Iterator[KernelTestCase]:
    """Yield cases of two lengths, since the second makes torch compile the program that serves all others."""
    config = bare.config.get_text_config()
    for heads, key_heads, size in attention_head_shapes(bare.config):
        # The scale is compiled into the program, so it must be the one that the model's layers give.
        scale = (getattr(config, "query_pre_attn_scalar", None) or size) ** -0.5
        for longest, parents, window in (
            (FLEX_MIN_TOKENS, _UNSHARED_PARENTS, 33),
            (FLEX_MIN_TOKENS + 140, _TREE_PARENTS, None),
        ):
            lengths = [70, longest, 19, 11]
            shapes = [(1, sum(lengths), count, size) for count in (heads, key_heads, key_heads)]
            options = AttentionOptions(scale, window, config.attn_logit_softcapping)
            yield KernelTestCase(functools.partial(_run_attention_case, lengths, parents, options), shapes)


def _gated_activation_cases(bare: PreTrainedModel) -> Iterator[KernelTestCase]:
    def run(
        activation: Activation, kernels: Kernels, gate: Tensor, value: Tensor, grad: Tensor
    ) -> list[Tensor]:
        middle = ops.choose_gated_activation(activation, gate, kernels)
        output = middle.forward(gate, value)
        return [output, *middle.backward(gate, value, with_output=False)[1](grad)]

    mlps = {(kind, it.gate_proj.out_features) for it in bare.modules() if (kind := mlp_activation(it))}
    for activation, width in mlps:
        yield KernelTestCase(functools.partial(run, activation), [(_CASE_TOKENS, width)] * 3)


def _rms_norm_cases(bare: PreTrainedModel) -> Iterator[KernelTestCase]:
    def offset(kernels: Kernels, inputs: Tensor, weight: Tensor) -> Tensor:
        return ops.gemma_rms_norm(inputs, weight / 4, _NORM_EPS, kernels)

    def with_sum(kernels: Kernels, added: Tensor, residual: Tensor, weight: Tensor) -> Sequence[Tensor]:
        return ops.add_rms_norm(added, residual, weight / 4, _NORM_EPS, kernels)

    def run(
        norm: Callable[..., Tensor | Sequence[Tensor]], kernels: Kernels, *inputs: Tensor
    ) -> list[Tensor]:
        *states, weight = inputs
        # The backward kernel is compiled once with the weight's gradient, and once without.
        frozen = _outputs_and_gradients(lambda *it: norm(kernels, *it, weight), *states)
        trained = _outputs_and_gradients(functools.partial(norm, kernels), *inputs)
        # Among so many, a fault in the rows that fill no whole block would pass for rounding.
        return [*frozen, *trained, *(it[:, -_CASE_TOKENS:] for it in frozen)]

    # The backward kernels run a program on each multiprocessor, and loop only if there are more rows than those.
    programs = (
        torch.cuda.get_device_properties(None).multi_processor_count if torch.cuda.is_available() else 0
    )
    rows = programs + _CASE_TOKENS
    for width in {len(it.weight) for it in bare.modules() if type(it).__name__ in GEMMA_NORM_CLASSES}:
        for count in (rows, _MANY_ROWS + _CASE_TOKENS) if width <= _NARROW else (rows,):
            yield KernelTestCase(functools.partial(run, offset), [(1, count, width), (width,)])
    if any(type(it).__name__ in LLAMA_BLOCK_CLASSES for it in bare.modules()):
        width = layer_configs(bare.config)[0].hidden_size
        yield KernelTestCase(functools.partial(run, with_sum), [(1, rows, width), (1, rows, width), (width,)])


def _rotary_cases(bare: PreTrainedModel) -> Iterator[KernelTestCase]:
    def run(kernels: Kernels, query: Tensor, key: Tensor, angles: Tensor) -> list[Tensor]:
        angles = angles.repeat(1, 1, 2)
        return _outputs_and_gradients(
            lambda q, k: ops.apply_rotary_qk(q, k, angles.cos(), angles.sin(), kernels), query, key
        )

    for heads, key_heads, size in attention_head_shapes(bare.config):
        yield KernelTestCase(
            run,
            [
                (1, _CASE_TOKENS, heads, size),
                (1, _CASE_TOKENS, key_heads, size),
                (1, _CASE_TOKENS, size // 2),
            ],
        )


def _cross_entropy_cases(bare: PreTrainedModel) -> Iterator[KernelTestCase]:
    config = bare.config.get_text_config()
    softcap = getattr(config, "final_logit_softcapping", None)

    def run(kernels: Kernels, logits: Tensor) -> list[Tensor]:
        targets = torch.tensor([0, config.vocab_size // 2, config.vocab_size - 1]).to(logits.device)
        options = LMHeadOptions(
            logits.dtype,
            _CASE_TOKENS,
            softcap=softcap,
            softmax=ops.choose_cross_entropy_kernel(logits, kernels),
        )
        # Spread out, so that the target's own gradient doesn't hide all the others.
        return [cross_entropy_in_place(logits.mul_(8), targets, options), logits]

    yield KernelTestCase(run, [(_CASE_TOKENS, config.vocab_size)])


KERNEL_TEST_CASES = {
    Kernel.VARLEN_ATTENTION: _varlen_attention_cases,
    Kernel.FLEX_ATTENTION: _flex_attention_cases,
    Kernel.LIGER_GATE: _gated_activation_cases,
    Kernel.LIGER_NORM: _rms_norm_cases,
    Kernel.LIGER_ROTARY: _rotary_cases,
    Kernel.LIGER_SOFTMAX: _cross_entropy_cases,
}
