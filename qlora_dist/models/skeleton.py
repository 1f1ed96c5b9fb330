"""Builds a model's modules on the meta device, and finds its parts: decoder, blocks, embeddings and towers."""

import copy
import functools
import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from peft import PeftModel
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D

from qlora_dist.errors import InputError
from qlora_dist.models.reward_config import is_sequence_classifier

_PEFT_PREFIX = "base_model.model."
# What stands before a decoder's own names: in a text-only class, in a wrapper, and in transformers 4's wrappers.
_ANY_PREFIX = re.compile(r"^(model\.)?(language_model\.|text_model\.)?(model\.)?")

ADAPTER_NAME = "default"
"""peft's name for a model's only adapter."""
SCORE_HEAD = "score"
"""transformers' name for the head of a decoder's sequence classifier."""

# No model has a buffer of more elements.
_LARGEST_BUFFER = 2**28
_TENSOR_FACTORIES: set[Callable] = {torch.empty, torch.zeros, torch.ones, torch.randn}
# What peft adds to the name of a base tensor.
_PEFT_NAME_PARTS = re.compile(
    rf"^base_model\.model\.|\.(?:base_layer|original_module|modules_to_save\.{ADAPTER_NAME}|token_adapter)(?=\.|$)"
)

# A subclass of torch's linear layer that computes something else.
_NOT_LINEAR = ("DeepseekV4GroupedLinear",)


def build_empty_model(
    config: PreTrainedConfig,
    dtype: torch.dtype,
    trust_remote_code: bool = False,
    *,
    with_towers: bool = False,
) -> PreTrainedModel:
    """Build the checkpoint's own class, with its parameters on the meta device and its buffers real."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    loader: Any = auto_model_class(config)
    try:
        if config.is_encoder_decoder and loader is not AutoModelForCausalLM:
            raise ValueError("it has an encoder for text, which a decoder attends to")
        with init_empty_weights(include_buffers=False), _HugeTensorsOnMeta():
            model = loader.from_config(
                config,
                dtype=dtype,
                attn_implementation=default_attn_implementation(config),
                trust_remote_code=trust_remote_code,
            )
        if has_score_head(model):
            _require_plain_score_head(model)
        elif model.get_output_embeddings() is None:
            raise ValueError("transformers names no head for it")
        model.tie_weights()
        detach_towers(model, keep=with_towers)
    except (ValueError, ImportError, NotImplementedError) as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(
            f"Can't build {config.model_type} as a causal language model: {cause}",
            "Install what it lacks."
            if isinstance(error, ImportError)
            else "Give a decoder model, one that AutoModelForCausalLM or AutoModelForImageTextToText loads.",
        ) from None
    add_recurrent_cpu_fallback(model)
    return model


def _require_plain_score_head(model: PreTrainedModel) -> None:
    others = {name: it for name, it in model.named_children() if it is not model.base_model}
    head = others.pop(SCORE_HEAD, None)
    if others or type(head) is not nn.Linear or head.bias is not None:
        raise InputError(
            f"{type(model).__name__} is no decoder with one linear layer that scores its last token.",
            "Give a model of another family, such as Llama, Qwen, Mistral or Gemma 3.",
        )


def auto_model_class(config: PreTrainedConfig) -> type:
    """Return the auto class that loads the whole checkpoint. `AutoModelForCausalLM` may drop its towers."""
    if is_sequence_classifier(config):
        return AutoModelForSequenceClassification
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    if type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING and not is_causal:
        return AutoModelForMultimodalLM
    return AutoModelForCausalLM


def text_only_class(config: PreTrainedConfig) -> str | None:
    """Name the class that `AutoModelForCausalLM` gives for a multimodal model, if that is not its own."""
    has_one_class = auto_model_class(config) in (AutoModelForCausalLM, AutoModelForSequenceClassification)
    if has_one_class or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    causal = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return None if causal is MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)] else causal.__name__


def default_attn_implementation(config: PreTrainedConfig) -> str | None:
    """Return `eager` for a model with a soft cap, which only that applies; else None, for transformers' default."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


class _HugeTensorsOnMeta(TorchFunctionMode):
    """A mode that creates huge tensors on the meta device. A module would first allocate 15 GB of experts."""

    def __torch_function__(
        self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func in _TENSOR_FACTORIES:
            on_meta = func(*args, **kwargs | {"device": "meta"})
            if on_meta.numel() > _LARGEST_BUFFER:
                return on_meta
        return func(*args, **kwargs)


def unwrap_peft(model: PeftModel | PreTrainedModel) -> PreTrainedModel:
    """Return the transformers model, whether or not peft wraps it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def strip_peft_name(name: str) -> str:
    """Return the name that a tensor or module of a peft model has in the model without adapters."""
    return _PEFT_NAME_PARTS.sub("", name)


def is_adapter_tensor(name: str) -> bool:
    return ".lora_" in name or ".trainable_tokens_" in name


def find_decoder(model: PreTrainedModel) -> PreTrainedModel:
    """Return the module that takes token ids and gives the last hidden states."""
    if model.config.get_text_config() is model.config and model.base_model is not model:
        return model.base_model
    decoder = model.get_decoder()
    return decoder.base_model if isinstance(decoder, PreTrainedModel) else decoder


def find_decoder_blocks(model: PreTrainedModel) -> list[nn.Module]:
    """Return the decoder's blocks, in order."""
    towers = get_towers(model)
    lists = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) and not towers.contains(name)
    ]
    # A few configs count their blocks under another name, or count each twice.
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    if not (lists := [blocks for blocks in lists if len(blocks) == count] or lists):
        raise InputError(
            f"Can't find the blocks of this {model.config.model_type} model.",
            "Use a model whose blocks stand in one list.",
        )
    largest = max(lists, key=count_parameters)
    return list(largest)


def has_score_head(model: PreTrainedModel) -> bool:
    """Whether this is a reward model, whose head gives a token one score in place of logits."""
    return is_sequence_classifier(model.config)


def find_head(model: PreTrainedModel) -> Any:
    """Return the LM head, or a reward model's score head."""
    return model.get_submodule(SCORE_HEAD) if has_score_head(model) else model.get_output_embeddings()


def vocabulary_layer_names(skeleton: PreTrainedModel) -> tuple[str, ...]:
    """Return the names of the layers with a row for each token: the embedding, and any LM head."""
    return embedding_and_head_names(skeleton)[: 1 if has_score_head(skeleton) else 2]


def embedding_and_head_names(skeleton: PreTrainedModel) -> tuple[str, str]:
    """Return the module names of the embedding and the head."""
    names = {module: name for name, module in skeleton.named_modules()}
    return names[skeleton.get_input_embeddings()], names[find_head(skeleton)]


def untied_embeddings(model: PreTrainedModel) -> list[nn.Module]:
    """Return the embedding and the head, or nothing if they are tied."""
    embedding, head = model.get_input_embeddings(), find_head(model)
    return [] if set(embedding.parameters()) & set(head.parameters()) else [embedding, head]


def find_routers(model: nn.Module) -> dict[str, nn.Module]:
    """Find the MoE routers. A small change in one flips a choice of experts, so they aren't quantised."""
    return {
        f"{name}.{child}": router
        for name, module in model.named_modules()
        if hasattr(module, "experts")
        for child, router in module.named_children()
        if child in ("gate", "router")
    }


def find_linear_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Find the linear layers of a model without adapters: all but the LM head, the routers and those in towers."""
    spared = {
        find_head(model),
        *(m for router in find_routers(model).values() for m in router.modules()),
    }
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).__name__ not in _NOT_LINEAR
        and isinstance(module, nn.Linear | Conv1D)
        and module not in spared
        and not get_towers(model).contains(name)
    }


def find_block_linear_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Find those of `find_linear_layers` that lie inside the decoder's blocks."""
    inside = {module for block in find_decoder_blocks(model) for module in block.modules()}
    return {name: layer for name, layer in find_linear_layers(model).items() if layer in inside}


def find_fused_experts(model: nn.Module) -> dict[str, nn.Parameter]:
    return {
        name: tensor
        for name, tensor in model.named_parameters()
        if tensor.ndim == 3 and ".experts." in name and not get_towers(model).contains(name)
    }


def count_parameters(module: nn.Module) -> int:
    return sum(tensor.numel() for tensor in module.parameters())


def rotary_switch_length(config: PreTrainedConfig) -> int | None:
    """Return the length past which LongRoPE changes every position's encoding. None for other models."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    return rope.get("original_max_position_embeddings") or getattr(
        text, "original_max_position_embeddings", 0
    )


def find_batching_obstacle(config: PreTrainedConfig, longest: int) -> str | None:
    """Say why examples of up to `longest` tokens would affect each other in a batch, if they would."""
    switch = rotary_switch_length(config)
    if switch is not None and longest > switch:
        return "rotary scaling depends on the length"
    if longest > (getattr(config.get_text_config(), "keep_window_size", None) or longest):
        return "choice among equally good keys depends on the padding"
    return None


class AttentionHeadShape(NamedTuple):
    """An attention layer's number of query heads, number of KV heads and head size."""

    heads: int
    key_heads: int
    size: int


def layer_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """Return the decoder's config as each block sees it, or as all do. Reading a field that differs raises."""
    text = config.get_text_config()
    return list(text.per_layer_config) if getattr(text, "is_heterogeneous", False) else [text]


def attention_head_shapes(config: PreTrainedConfig) -> set[AttentionHeadShape]:
    """Return the head shapes of the attention layers, if there are any. They may differ by block."""
    shapes = set()
    for layer in layer_configs(config):
        if isinstance(heads := getattr(layer, "num_attention_heads", None), int):
            key_heads = getattr(layer, "num_key_value_heads", None) or heads
            named = {size for name in ("head_dim", "global_head_dim") if (size := getattr(layer, name, None))}
            shapes |= {
                AttentionHeadShape(heads, key_heads, size) for size in named or {layer.hidden_size // heads}
            }
    return shapes


def config_has_dropout(config: PreTrainedConfig) -> bool:
    random_fields = ("dropout", "pdrop", "jitter_noise", "layerdrop")
    return any(
        isinstance(value, float) and value > 0 and name.endswith(random_fields) and "classifier" not in name
        for name, value in vars(config.get_text_config()).items()
    )


@dataclass(frozen=True)
class MultimodalTowers:
    """A model's vision and audio towers: what it has outside its decoder and LM head. None is quantised."""

    paths: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    """The names of all their modules and tensors, which a name in an adapter's config must not match."""
    elements_left_out: int = 0

    def contains(self, name: str) -> bool:
        """Whether this module or tensor, of the model or of peft's wrapper, lies in a tower."""
        return f"{name.removeprefix(_PEFT_PREFIX)}.".startswith(tuple(f"{path}." for path in self.paths))

    @property
    def pattern(self) -> str | None:
        """A regular expression for the towers, for peft's `exclude_modules`."""
        return f"({'|'.join(map(re.escape, self.paths))})(\\..*)?" if self.paths else None


def get_towers(model: nn.Module) -> MultimodalTowers:
    """Return the towers that `detach_towers` found."""
    return vars(model).get("_towers", MultimodalTowers())


def detach_towers(model: PreTrainedModel, *, keep: bool = False) -> None:
    """Note the model's towers and, without `keep`, take out those that text doesn't pass through."""
    decoder = find_decoder(model)
    text_parts = {decoder, model.get_input_embeddings(), find_head(model)}
    is_wrapper = model.config.get_text_config() is not model.config
    towers: dict[str, nn.Module] = {}

    def search(parent: nn.Module, prefix: str) -> None:
        # A wrapper may hold a whole causal language model, whose other parts belong to its head.
        is_outside = is_wrapper and (parent is model or parent not in (decoder, model.get_decoder()))
        for name, child in parent.named_children():
            if text_parts.intersection(child.modules()):
                if decoder in child.modules():
                    search(child, f"{prefix}{name}.")
            elif count_parameters(child) and (is_outside or (not is_wrapper and _is_vision_or_audio(child))):
                towers[prefix + name] = child

    search(model, "")
    names = [
        name
        for path, tower in towers.items()
        for name, _ in (*tower.named_modules(prefix=path), *tower.named_parameters(prefix=path))
    ]
    unused = (
        [] if keep else [path for path, tower in towers.items() if not _tower_runs_on_text(tower, decoder)]
    )
    for path in unused:
        model.set_submodule(path, nn.Module())
    vars(model)["_towers"] = MultimodalTowers(
        tuple(towers), tuple(names), sum(count_parameters(towers[path]) for path in unused)
    )


def _is_vision_or_audio(module: nn.Module) -> bool:
    """Whether this is a tower, in the few models whose towers stand among the decoder's own parts."""
    return not isinstance(module, nn.ModuleList) and any(
        re.search("Vision|Audio|Image|VQVAE", type(it).__name__) for it in module.modules()
    )


def _tower_runs_on_text(tower: nn.Module, decoder: nn.Module) -> bool:
    """Whether a tower embeds some of the token ids, and so runs on all text, as in Gemma 3n and Phi-4."""
    if isinstance(tower, PreTrainedModel):
        return False
    return tower in decoder.children() or any(isinstance(it, nn.Embedding) for it in tower.children())


def allow_text_only_training(model: PreTrainedModel) -> None:
    """Keep a multimodal wrapper out of training mode, in which some insist on being told which tokens are images."""

    def leave_training_mode(wrapper: nn.Module, _inputs: object) -> None:
        wrapper.training = False  # The decoder inside stays as it is.

    decoder = find_decoder(model)
    for module in model.modules() if get_towers(model).paths else ():
        if module not in (model, decoder) and decoder in module.modules():
            module.register_forward_pre_hook(leave_training_mode)


def translate_weight_name(name: str, model: PreTrainedModel) -> str:
    """Return this model's name for a tensor or module that was saved from its text-only class, or its wrapper."""
    towers = get_towers(model)
    if not (towers.paths or "language_model." in name) or towers.contains(name):
        return name
    peft_prefix = _PEFT_PREFIX if name.startswith(_PEFT_PREFIX) else ""
    first, dot, rest = _ANY_PREFIX.sub("", name.removeprefix(peft_prefix)).partition(".")
    paths = {module: path for path, module in model.named_modules()}
    parts = (
        *(paths[it] for it in (*find_decoder(model).children(), find_head(model))),
        *towers.paths,
    )
    path = next((path for path in parts if path.rpartition(".")[2] == first), None)
    return f"{peft_prefix}{path}{dot}{rest}" if path else name


def add_recurrent_cpu_fallback(model: nn.Module) -> None:
    """Make recurrent layers use transformers' torch code on CPU tensors, although GPU kernels are installed.

    Up to 5.22 at least, transformers binds an installed kernel when it imports a model, and calls it on any device.
    The start-up check's reference and the merge run on the CPU.
    """
    find_swaps = functools.cache(_find_kernel_fallbacks)
    for module in model.modules():
        file = type(module).__module__
        # Every layer that calls such a kernel begins with a convolution.
        if any(isinstance(it, nn.Conv1d) for it in module.children()) and (swaps := find_swaps(file)):
            hooks = _CPUFallbackHooks(file, swaps)
            module.register_forward_pre_hook(hooks.use_torch_code, with_kwargs=True)
            module.register_forward_hook(hooks.restore_kernels, with_kwargs=True, always_call=True)


@dataclass(frozen=True)
class _KernelFallback:
    installed: Callable
    plain: Callable


@dataclass(frozen=True)
class _CPUFallbackHooks:
    file: str
    swaps: dict[str, _KernelFallback]

    def use_torch_code(self, _layer: nn.Module, args: tuple, kwargs: dict) -> None:
        if _is_on_cpu(args, kwargs):
            self._set_module_functions({name: swap.plain for name, swap in self.swaps.items()})

    def restore_kernels(self, _layer: nn.Module, args: tuple, kwargs: dict, _output: object) -> None:
        if _is_on_cpu(args, kwargs):
            self._set_module_functions({name: swap.installed for name, swap in self.swaps.items()})

    @torch.compiler.disable
    def _set_module_functions(self, functions: dict[str, Callable]) -> None:
        vars(sys.modules[self.file]).update(functions)

    def __deepcopy__(self, _memo: object) -> "_CPUFallbackHooks":
        """Return the same hooks, since a copy of the model must put back the very same functions."""
        return self


def _is_on_cpu(args: tuple, kwargs: dict) -> bool:
    """Whether the inputs are on the CPU, or on the meta device, where the memory estimate runs a layer."""
    hidden = next((it for it in (*args, *kwargs.values()) if isinstance(it, Tensor)), None)
    return hidden is not None and (hidden.is_cpu or hidden.is_meta)


def _find_kernel_fallbacks(file: str) -> dict[str, _KernelFallback]:
    swaps = {}
    for name, value in vars(sys.modules[file]).items():
        # With the `kernels` package, the function is inside a module.
        wrapper = (
            _closure_variables(type(value).forward).get("func") if isinstance(value, nn.Module) else value
        )
        if (bound := _closure_variables(wrapper)).get("is_new_implementation"):
            swaps[name] = _KernelFallback(
                value, functools.partial(_call_with_accepted_kwargs, bound["torch_function"])
            )
    return swaps


def _closure_variables(function: object) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}


def _call_with_accepted_kwargs(function: Callable, /, *args: object, **kwargs: object) -> object:
    own = inspect.signature(function).parameters
    return function(*args, **{name: value for name, value in kwargs.items() if name in own})
