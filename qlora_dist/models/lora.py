"""Builds peft's LoRA config from the settings, and adds the adapters to a model that has no weights yet."""

import copy
import dataclasses
import difflib
import importlib.util
import logging
import re
import warnings
from collections.abc import Collection

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from qlora_dist.config.model import AdapterSettings, is_regex_target
from qlora_dist.errors import InputError
from qlora_dist.models.skeleton import (
    ADAPTER_NAME,
    embedding_and_head_names,
    find_block_linear_layers,
    find_decoder,
    find_fused_experts,
    find_linear_layers,
    find_routers,
    get_towers,
    has_score_head,
    strip_peft_name,
    text_only_class,
    translate_weight_name,
    untied_embeddings,
    vocabulary_layer_names,
)

logger = logging.getLogger(__name__)

_ATTENTION_WORDS = ("attn", "attention")
_OTHER_CLASSES_MARKER = "|(?#any other class)"


def lora_config(
    model: PreTrainedModel, settings: AdapterSettings, skipped: Collection[str] = ()
) -> LoraConfig:
    """Build peft's config, with the targets resolved against the model. Fused experts and routers are tensors."""
    every_layer = find_linear_layers(model)
    layers = list(find_block_linear_layers(model))
    experts = list(find_fused_experts(model))
    routers = find_routers(model)
    chosen: set[str] = set()
    for target in settings.target_names:
        if target == "all-linear":
            matches = [name for name in layers if not _is_barred_by_peft(name, model)] + experts
        elif target == "attention":
            matches = [name for name in layers if any(word in name for word in _ATTENTION_WORDS)]
        elif target == "experts":
            matches = [name for name in layers + experts if ".experts." in name]
        elif is_regex_target(target):
            matches = _layers_matching_pattern(target, layers, model, with_tower=settings.train_vision)
        else:
            matches = [name for name in (*layers, *experts, *routers) if f".{name}".endswith(f".{target}")]
        if not matches:
            raise _unknown_target_error(target, [*layers, *experts, *routers])
        chosen.update(matches)
    chosen = {name for name in chosen if name not in skipped and name.rpartition(".")[0] not in skipped}
    if not chosen:
        raise InputError(
            "peft can load no adapter on any of --lora_targets in this model.", "Name other layers."
        )
    tensors = {name for name in chosen if name in experts}
    tensors |= {
        f"{name}.weight" for name in chosen & set(routers) if not isinstance(routers[name], nn.Linear)
    }
    modules = {name for name in chosen if name not in tensors and f"{name}.weight" not in tensors}
    if tensors and (settings.lora_dropout or settings.use_dora):
        raise InputError(
            "peft has neither dropout nor DoRA for adapters on fused experts or routers.",
            "Leave those off, or use --lora_targets attention, which trains no experts. Either changes the run.",
        )
    whole, is_tied = _resolve_modules_to_save(model, settings.saved_module_names)
    modules = {name for name in modules if not any(f".{part}." in f".{name}." for part in whole)}
    towers = get_towers(model)
    return LoraConfig(
        # For a classifier, peft trains the head whole.
        task_type="SEQ_CLS" if has_score_head(model) else "CAUSAL_LM",
        r=settings.lora_r,
        lora_alpha=int(settings.alpha) if settings.alpha.is_integer() else settings.alpha,
        lora_dropout=settings.lora_dropout,
        target_modules=shortest_unique_suffixes(
            modules, [name for name, _ in model.named_modules() if not towers.contains(name)]
        ),
        exclude_modules=towers.pattern,
        target_parameters=shortest_unique_suffixes(tensors, [*dict(model.named_parameters()), *towers.names])
        or None,
        use_rslora=settings.use_rslora,
        use_dora=settings.use_dora,
        modules_to_save=_names_excluding_towers(whole, model) or None,
        ensure_weight_tying=is_tied,
        fan_in_fan_out=any(isinstance(every_layer.get(name), Conv1D) for name in modules),
    )


def _layers_matching_pattern(
    pattern: str, layers: list[str], model: PreTrainedModel, *, with_tower: bool
) -> list[str]:
    """Return the layers whose whole name matches `pattern`, as peft reads one."""
    matches = re.compile(pattern).fullmatch
    head = [name for name in embedding_and_head_names(model) if matches(name)]
    tower = [] if with_tower else [name for name in get_towers(model).names if matches(name)]
    if left_out := head + tower:
        logger.warning(
            f"--lora_targets also matches {left_out[0]}, but only the decoder's blocks get adapters.\n"
            "Fix: --train_vision adapts a tower, and --lora_modules_to_save trains an embedding or head."
        )
    if found := [name for name in layers if matches(name)]:
        return found
    raise InputError(
        f"--lora_targets: the pattern {pattern} matches no layer of this model's blocks.",
        f"It must match a whole name, such as {layers[0]}.",
    )


def _is_barred_by_peft(name: str, model: PreTrainedModel) -> bool:
    """Whether Mamba's kernels read this weight without calling its layer, so that an adapter would be skipped."""
    mamba = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
    return model.config.model_type in mamba and name.endswith(".out_proj")


def _resolve_modules_to_save(model: PreTrainedModel, names: list[str]) -> tuple[list[str], bool]:
    """Return peft's `modules_to_save`, and whether they include a tied embedding, whose head must stay tied."""
    modules = [
        name
        for name, module in model.named_modules()
        if any(True for _ in module.parameters()) and not get_towers(model).contains(name)
    ]
    for name in names:
        if not any(f".{module}".endswith(f".{name}") for module in modules):
            real = sorted({module.rpartition(".")[2] for module in modules} - {""})
            raise InputError(
                f"--lora_modules_to_save: this model has no {name}.",
                f"Name some of {', '.join(name for name in real if not name.isdigit())}.",
            )
    embeddings = embedding_and_head_names(model)
    is_tied = not untied_embeddings(model) and any(name.endswith(tuple(names)) for name in embeddings)
    return (sorted({*names, *(it.rpartition(".")[2] for it in embeddings)}) if is_tied else names), is_tied


def _names_excluding_towers(endings: list[str], model: PreTrainedModel) -> list[str]:
    """Spell out each ending that a tower's module has too, since peft takes every module whose name ends so."""
    towers = get_towers(model)
    own = [name for name, _ in model.named_modules() if not towers.contains(name)]
    spelled_out = []
    for ending in endings:
        is_ambiguous = any(name.endswith(ending) for name in towers.names)
        spelled_out += [name for name in own if name.endswith(ending)] if is_ambiguous else [ending]
    return spelled_out


def retarget_lora_config(config: LoraConfig, model: PreTrainedModel) -> LoraConfig:
    """Make a config that was saved for any class of this checkpoint pick the decoder's parts in this one."""
    towers = get_towers(model)

    def renamed(names: Collection[str]) -> list[str]:
        own = (
            translate_weight_name(name, model)
            if name.startswith(("model.", "language_model.model."))
            else name
            for name in names
        )
        return [name for name in own if not towers.contains(name)]

    if not isinstance(config.target_modules, str | None):
        config.target_modules = set(renamed(config.target_modules))
    config.target_parameters = renamed(config.target_parameters or []) or None
    config.modules_to_save = _names_excluding_towers(renamed(config.modules_to_save or []), model) or None
    if towers.pattern and config.exclude_modules != towers.pattern:
        given = config.exclude_modules or []
        patterns = (
            [given] if isinstance(given, str) else [f"(.*\\.)?{re.escape(name)}" for name in sorted(given)]
        )
        config.exclude_modules = "|".join([*patterns, towers.pattern])
    return config


def bind_config_to_model_class(config: LoraConfig, model: PreTrainedModel) -> LoraConfig:
    """Return the config to save, which peft loads on this model's class and refuses on the text-only one.

    There the short names of the targets would match, and no tensor's name, for which peft only warns.
    """
    if not (text_only_class(model.config) and isinstance(config.exclude_modules, str)):
        return config
    paths = {module: path for path, module in model.named_modules()}
    own = (paths[find_decoder(model)], paths[model.get_output_embeddings()], *get_towers(model).paths)
    # peft excludes no tensors, so those are named in full.
    endings = tuple(f".{name}" for name in config.target_parameters or ())
    tensors = [name for name, _ in model.named_parameters() if f".{name}".endswith(endings)]
    bound = copy.copy(config)
    bound.exclude_modules = (
        f"{config.exclude_modules}{_OTHER_CLASSES_MARKER}(?!{'|'.join(map(re.escape, own))}).*"
    )
    bound.target_parameters = tensors or None
    # Only with no task do peft's auto classes look here.
    bound.task_type = None
    bound.auto_mapping = {"base_model_class": type(model).__name__, "parent_library": "transformers"}
    return bound


def unbind_lora_config(config: LoraConfig) -> LoraConfig:
    """Undo `bind_config_to_model_class`, since we rename the tensors for any class."""
    if not (isinstance(config.exclude_modules, str) and _OTHER_CLASSES_MARKER in config.exclude_modules):
        return config
    excluded = config.exclude_modules.partition(_OTHER_CLASSES_MARKER)[0]
    return dataclasses.replace(config, exclude_modules=excluded, task_type="CAUSAL_LM", auto_mapping=None)


def add_trainable_tokens(config: LoraConfig, model: PreTrainedModel, tokens: list[int]) -> LoraConfig:
    """Also train these tokens' rows of the embedding and of the head, in each that isn't trained whole.

    They come after any rows that `config` trains already.
    """
    names = vocabulary_layer_names(model)
    given = config.trainable_token_indices or {}
    rows = dict(given) if isinstance(given, dict) else {names[0].rpartition(".")[2]: given}
    for name in names if untied_embeddings(model) else names[:1]:
        shortest = _names_excluding_towers([name.rpartition(".")[2]], model)
        key = next(key for key in (*rows, *shortest) if name.endswith(key))
        old = rows.get(key, [])
        new = [token for token in tokens if token not in old]
        if new and not name.endswith(tuple(config.modules_to_save or ())):
            rows[key] = [*old, *new]
            config.trainable_token_indices = rows
    return config


def layers_to_leave_unquantized(model: PeftModel, bare: PreTrainedModel) -> list[str]:
    """Return the name endings of the layers that a 4-bit base would quantise, and that are trained whole instead."""
    trained = {strip_peft_name(name) for name, tensor in model.named_parameters() if tensor.requires_grad}
    whole = {name for name in find_linear_layers(bare) if f"{name}.weight" in trained}
    return shortest_unique_suffixes(whole, [name for name, _ in bare.named_modules()])


def shortest_unique_suffixes(chosen: set[str], everything: list[str]) -> list[str]:
    """Return name endings that pick out exactly `chosen`. Servers expect `q_proj`, not a name for each block."""
    endings: set[str] = set()
    others = [f".{name}" for name in everything if name not in chosen]
    for name in sorted(chosen):
        if not f".{name}".endswith(tuple(f".{ending}" for ending in endings)):
            parts = name.split(".")
            candidates = (
                ".".join(parts[-count:]) for count in range(1 + (parts[-1] == "weight"), len(parts))
            )
            endings.add(next((c for c in candidates if not any(o.endswith(f".{c}") for o in others)), name))
    return sorted(endings)


def _unknown_target_error(target: str, names: list[str]) -> InputError:
    real = sorted({name.rpartition(".")[2] for name in names})
    close = difflib.get_close_matches(target, real, n=1)
    return InputError(
        f"--lora_targets: {target} is not a layer of this model's blocks, which have {', '.join(real)}.",
        f"{f'Did you mean {close[0]}? ' if close else ''}Name some of those, or use all-linear or attention.",
    )


def add_adapters(skeleton: PreTrainedModel, config: LoraConfig, seed: int, *, real: bool = True) -> PeftModel:
    """Add LoRA adapters, initialised as peft does under this seed. Without `real` they stay on the meta device."""
    if real:
        replace_meta_parameters(skeleton)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return wrap_with_peft(skeleton, config, low_cpu_mem_usage=not real)


def wrap_with_peft(
    model: PreTrainedModel, config: LoraConfig, *, low_cpu_mem_usage: bool = False
) -> PeftModel:
    """Add the adapters. peft imports bitsandbytes whenever it is installed, even for an unquantised model."""
    try:
        if importlib.util.find_spec("bitsandbytes"):
            importlib.import_module("bitsandbytes")
    except Exception as error:  # A build for another device or torch fails in any way.
        raise InputError(
            f"bitsandbytes is installed, and peft needs it to import, but it fails: {error!r}",
            "Install one built for this torch and device. A run with --quantization none or int8 needs none:"
            " there, `pip uninstall bitsandbytes` will do.",
        ) from None
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "You have passed exclude_modules"
        )  # The towers have been taken out.
        return get_peft_model(model, config, ADAPTER_NAME, low_cpu_mem_usage=low_cpu_mem_usage)


def replace_meta_parameters(skeleton: nn.Module) -> None:
    """Swap meta parameters for one float32 zero each, stretched to their shape.

    peft gives an adapter the device and type of its layer, and loading then only replaces each one's data.
    """
    placeholders = {
        tensor: nn.Parameter(torch.zeros(()).expand(tensor.shape))
        for tensor in skeleton.parameters()
        if tensor.is_meta
    }
    for module in skeleton.modules():
        for name, tensor in list(module.named_parameters(recurse=False)):
            setattr(module, name, placeholders.get(tensor, tensor))


def trainable_tensors(model: PeftModel | PreTrainedModel) -> dict[str, nn.Parameter]:
    """Map each trainable tensor's name in the saved adapter or model to it. peft saves a tied one under each name."""
    if not isinstance(model, PeftModel):
        return {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
    # peft renames stand-ins: given sharded tensors, it would gather them.
    named = dict(model.named_parameters(remove_duplicate=False))
    stand_ins = {name: torch.empty(1, 1, device="meta") for name in named}
    tensors = {id(stand_ins[name]): tensor for name, tensor in named.items()}
    saved = get_peft_model_state_dict(model, state_dict=stand_ins, save_embedding_layers=False)
    trainable = {name: tensors[id(stand_in)] for name, stand_in in saved.items()}
    if set(trainable.values()) != {tensor for tensor in named.values() if tensor.requires_grad}:
        raise RuntimeError("The tensors that peft would save are not those that are trained.")
    return trainable


def convert_peft_state_dict(model: PeftModel, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return saved tensors as peft renames and converts them for loading, without loading them."""
    named: dict[str, torch.Tensor] = {}

    def take(_module: object, state: dict[str, torch.Tensor], *_: object) -> None:
        named.update(state)
        state.clear()

    with model.register_load_state_dict_pre_hook(take), warnings.catch_warnings(action="ignore"):
        set_peft_model_state_dict(model, tensors)
    return named


def find_unloadable_adapters(model: PeftModel) -> set[str]:
    """Find the layers and experts whose adapters peft would save and then not find.

    In a few models, its rules for old key names also rewrite the present ones.
    """
    saved = {
        name: torch.empty_like(tensor, device="meta") for name, tensor in trainable_tensors(model).items()
    }
    lost = {name for name in model.state_dict() if ".lora_" in name} - convert_peft_state_dict(
        model, saved
    ).keys()
    return {strip_peft_name(name.partition(".lora_")[0]) for name in lost}
