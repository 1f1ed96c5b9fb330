"""A shrunken random checkpoint of any architecture, saved as the hub ships it."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from bitsandbytes.functional import get_4bit_type
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto import modeling_auto

from benchmarks.census.configs import full_config
from qlora_dist.engine.checks.small_model import make_tiny_config
from tests.tiny import tiny_tokenizer

CLASSES = {
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
"""The name of the class that the hub's checkpoints have, for each `model_type`."""
VOCABULARY = 320
_LARGEST_ELEMENTS = 210_000_000
_TOWER_DEPTH = re.compile(r"(^|_)(depth|layers|num_blocks)$")
_TOWER_WIDTHS = ("hidden_size", "embed_dim", "d_model")
_TOWER_HEADS = ("num_attention_heads", "num_heads", "num_key_value_heads", "encoder_attention_heads")
_INTO_DECODER = re.compile(r"(out|text|output|lm)_hidden_size|output_dim|projection_dim")


def own_class(model_type: str) -> type[PreTrainedModel]:
    return getattr(transformers, CLASSES[model_type])


def small_configs(model_type: str) -> Iterator[PreTrainedConfig]:
    """From the smallest on. Not every architecture takes every cut."""
    for narrow_heads, narrow_towers in itertools.product((True, False), repeat=2):
        full = full_config(model_type)
        config = make_tiny_config(full, VOCABULARY, narrow_heads=narrow_heads)
        text = config.get_text_config()
        for part in {id(it): it for it in (config, text)}.values():
            for name, value in vars(part).items():
                if name.endswith(("dropout", "dropout_prob", "pdrop", "layerdrop", "jitter_noise")) and value:
                    setattr(part, name, 0.0)
        if "keep_window_size" in vars(text):
            # Equal tokens tie for a place in Doge's window, and transformers itself breaks ties by the length.
            text.keep_window_size = full.keep_window_size
        if "projection_dim" in vars(config):
            config.projection_dim = text.hidden_size
        _shrink_towers(config, text, narrow_towers)
        yield config


def _shrink_towers(config: PreTrainedConfig, text: PreTrainedConfig, narrow: bool) -> None:
    """They need only build, since no image is shown."""
    for part in vars(config).values():
        if not isinstance(part, PreTrainedConfig) or part is text:
            continue
        values = vars(part)
        for name, value in values.items():
            if name in ("layer_types", "mlp_layer_types", "deepstack_visual_indexes") and value:
                values[name] = [0] if "indexes" in name else value[:1]
            elif type(value) is not int:
                continue
            elif _TOWER_DEPTH.search(name):
                values[name] = min(value, 1)
            elif _INTO_DECODER.fullmatch(name):
                values[name] = text.hidden_size
            elif "intermediate_size" in name or "ffn_dim" in name or (narrow and name in _TOWER_WIDTHS):
                values[name] = 64
            elif narrow and name in (*_TOWER_HEADS, "head_dim"):
                values[name] = 32 if name == "head_dim" else 2
        _shrink_towers(part, text, narrow)


@torch.no_grad()
def write_checkpoint(
    folder: Path, model_type: str, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase | None = None
) -> None:
    """Its matrices lose nothing in NF4, so that plain float32 code is an exact reference for a 4-bit run."""
    with torch.device("meta"):
        size = own_class(model_type)(config).num_parameters()
    if size > _LARGEST_ELEMENTS:
        raise ValueError(f"its config doesn't shrink below {size:,} weights")
    torch.manual_seed(0)
    model = own_class(model_type)(config).float()
    # Each block of 64 then holds the largest code, whichever way it runs, and all blocks have one scale.
    codes = torch.cat([get_4bit_type("nf4", device="cpu"), torch.tensor([-1.0, 1.0] * 3)])
    for tensor in model.parameters():
        if tensor.ndim >= 2:
            scale = 2.0 ** round(-0.5 * torch.tensor(max(tensor.shape[1:])).log2().item())
            tensor.copy_(scale * codes[torch.randint(len(codes), tensor.shape)])
            tensor.view(-1)[-1] = scale
    model.save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)


def load_checkpoint(model_type: str, folder: Path) -> PreTrainedModel:
    return own_class(model_type).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
