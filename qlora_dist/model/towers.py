"""Models that wrap a decoder together with towers for pictures or sound. Text needs only the decoder."""

import re
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

_PEFT_PREFIX = "base_model.model."
# What stands before a decoder's own names: in a text-only class, in a wrapper, and in transformers 4's wrappers.
_ANY_PREFIX = re.compile(r"^(model\.)?(language_model\.|text_model\.)?(model\.)?")


@dataclass(frozen=True)
class Towers:
    """What a model has outside its decoder and its head. None of it is quantised or adapted."""

    paths: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    """Of all their modules and tensors, which a name in an adapter's config must not match."""
    elements_left_out: int = 0

    def hold(self, name: str) -> bool:
        """Whether this module or tensor, of the model or of peft's wrapper, lies in a tower."""
        return f"{name.removeprefix(_PEFT_PREFIX)}.".startswith(tuple(f"{path}." for path in self.paths))

    @property
    def pattern(self) -> str | None:
        """For peft's `exclude_modules`."""
        return f"({'|'.join(map(re.escape, self.paths))})(\\..*)?" if self.paths else None


def towers_of(model: nn.Module) -> Towers:
    """Those that `set_towers_aside` found."""
    return vars(model).get("_towers", Towers())


def find_decoder(model: PreTrainedModel) -> PreTrainedModel:
    """The module that takes token ids and gives the last hidden states."""
    if model.config.get_text_config() is model.config and model.base_model is not model:
        return model.base_model
    decoder = model.get_decoder()
    return decoder.base_model if isinstance(decoder, PreTrainedModel) else decoder


def set_towers_aside(model: PreTrainedModel, *, keep: bool = False) -> None:
    """Note the model's towers and, without `keep`, take out those that text doesn't pass through."""
    decoder = find_decoder(model)
    text_parts = {decoder, model.get_input_embeddings(), model.get_output_embeddings()}
    is_wrapper = model.config.get_text_config() is not model.config
    towers: dict[str, nn.Module] = {}

    def search(parent: nn.Module, prefix: str) -> None:
        # A wrapper may hold a whole causal language model, whose other parts belong to its head.
        is_outside = is_wrapper and (parent is model or parent not in (decoder, model.get_decoder()))
        for name, child in parent.named_children():
            if text_parts.intersection(child.modules()):
                if decoder in child.modules():
                    search(child, f"{prefix}{name}.")
            elif _count(child) and (is_outside or (not is_wrapper and _sees_or_hears(child))):
                towers[prefix + name] = child

    search(model, "")
    names = [
        name
        for path, tower in towers.items()
        for name, _ in (*tower.named_modules(prefix=path), *tower.named_parameters(prefix=path))
    ]
    unused = [] if keep else [path for path, tower in towers.items() if not _meets_text(tower, decoder)]
    for path in unused:
        model.set_submodule(path, nn.Module())
    vars(model)["_towers"] = Towers(tuple(towers), tuple(names), sum(_count(towers[path]) for path in unused))


def _sees_or_hears(module: nn.Module) -> bool:
    """For the few models whose towers stand among the decoder's own parts."""
    return not isinstance(module, nn.ModuleList) and any(
        re.search("Vision|Audio|Image|VQVAE", type(it).__name__) for it in module.modules()
    )


def _meets_text(tower: nn.Module, decoder: nn.Module) -> bool:
    """A module that embeds some of the token ids runs on every row, as in Gemma 3n and Phi-4."""
    if isinstance(tower, PreTrainedModel):
        return False
    return tower in decoder.children() or any(isinstance(it, nn.Embedding) for it in tower.children())


def ask_for_no_pictures(model: PreTrainedModel) -> None:
    """In training mode, some wrappers insist on being told which tokens are pictures."""

    def leave_training_mode(wrapper: nn.Module, _inputs: object) -> None:
        wrapper.training = False  # The decoder inside stays as it is.

    decoder = find_decoder(model)
    for module in model.modules() if towers_of(model).paths else ():
        if module not in (model, decoder) and decoder in module.modules():
            module.register_forward_pre_hook(leave_training_mode)


def _count(module: nn.Module) -> int:
    return sum(tensor.numel() for tensor in module.parameters())


def own_name(name: str, model: PreTrainedModel) -> str:
    """What this model calls a tensor or module that was saved from its text-only class, or from its wrapper."""
    towers = towers_of(model)
    if not (towers.paths or "language_model." in name) or towers.hold(name):
        return name
    peft_prefix = _PEFT_PREFIX if name.startswith(_PEFT_PREFIX) else ""
    first, dot, rest = _ANY_PREFIX.sub("", name.removeprefix(peft_prefix)).partition(".")
    paths = {module: path for path, module in model.named_modules()}
    parts = (
        *(paths[it] for it in (*find_decoder(model).children(), model.get_output_embeddings())),
        *towers.paths,
    )
    path = next((path for path in parts if path.rpartition(".")[2] == first), None)
    return f"{peft_prefix}{path}{dot}{rest}" if path else name
