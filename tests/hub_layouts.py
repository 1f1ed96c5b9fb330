"""Tiny checkpoints of today's families, with the classes, keys and files that the hub's have."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from benchmarks.census.checkpoints import own_class, write_checkpoint
from tests.families import FAMILIES
from tests.tiny import SHAPE

_TEXT = {**SHAPE, "head_dim": 16, "pad_token_id": 0}
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_SQUARE = {**_TOWER, "image_size": 32, "patch_size": 8}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 16}
_MIXED = ["sliding_attention", "full_attention"]
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 64}

CONFIGS = {
    "qwen3_5": {"text_config": FAMILIES["hybrid"][1], "vision_config": _QWEN_TOWER},
    "gemma3": {
        "text_config": {**_TEXT, "sliding_window": 12, "layer_types": _MIXED},
        "vision_config": _SQUARE,
        "mm_tokens_per_image": 4,
        "image_token_index": 270,
    },
    # Its heads differ by layer, each layer has an embedding, and the last two reuse the first two's keys.
    "gemma4": {
        "text_config": {
            **_TEXT,
            "num_hidden_layers": 4,
            "layer_types": 2 * _MIXED,
            "num_kv_shared_layers": 2,
            "sliding_window": 12,
            "global_head_dim": 32,
            "vocab_size_per_layer_input": SHAPE["vocab_size"],
            "hidden_size_per_layer_input": 64,
            "final_logit_softcapping": 3.0,
        },
        "vision_config": {**_TOWER, "num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 16},
    },
    "mistral3": {
        "text_config": {**_TEXT, "model_type": "mistral"},
        "vision_config": {**_SQUARE, "model_type": "pixtral", "head_dim": 32},
        "image_token_index": 270,
    },
    "qwen3_vl": {
        "text_config": {
            **_TEXT,
            "rope_parameters": {
                "rope_type": "default",
                "mrope_section": [4, 2, 2],
                "mrope_interleaved": True,
            },
        },
        "vision_config": {**_QWEN_TOWER, "deepstack_visual_indexes": [0]},
    },
    "idefics3": {
        "text_config": {**_TEXT, "model_type": "llama"},
        "vision_config": _SQUARE,
        "pad_token_id": 0,
    },
    "gpt_oss": {**_TEXT, **_EXPERTS, "sliding_window": 12},
    "granitemoehybrid": {
        **SHAPE,
        **_EXPERTS,
        "shared_intermediate_size": 64,
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 4,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
    },
    "lfm2": {**SHAPE, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3": _TEXT,
    "qwen3_moe": {**_TEXT, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}
WRAPPERS = [name for name, config in CONFIGS.items() if "vision_config" in config]
PROCESSOR = {"image_processor_type": "OfThisBase"}


def rewrite(folder, change, **config):
    """`change` takes the tensors by key, and gives the new ones."""
    path = Path(folder, "model.safetensors")
    tensors = change({key: tensor.clone() for key, tensor in load_file(path).items()})
    save_file(tensors, path, metadata={"format": "pt"})
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


def save_checkpoint(folder, name):
    """`name` is one of CONFIGS, or of SHIPPED."""
    model_type, encode = SHIPPED.get(name, (name, None))
    folder = Path(folder)
    write_checkpoint(
        folder, model_type, AutoConfig.for_model(model_type, **json.loads(json.dumps(CONFIGS[model_type])))
    )
    if model_type in WRAPPERS:
        (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    if model_type == "qwen3_5":
        # A head for speculative decoding, which servers use and transformers doesn't load.
        rewrite(folder, lambda tensors: tensors | {"mtp.fc.weight": torch.randn(64, 128)})
    if encode:
        encode(folder)
    return str(folder)


def load_own_class(folder, name):
    """In float32, and made dense by transformers itself if it ships quantised."""
    model_type, _ = SHIPPED.get(name, (name, None))
    config = AutoConfig.from_pretrained(folder)
    if hasattr(config, "quantization_config"):
        config.quantization_config |= {"dequantize": True, "run_compressed": False}
    options = {"config": config, "dtype": torch.float32, "attn_implementation": "eager"}
    model = own_class(model_type).from_pretrained(folder, **options)
    return torch.nn.Module.float(model)  # transformers 5.17 leaves MXFP4's experts in bfloat16.


def _as_mxfp4(folder):
    def encode(tensors):
        for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            experts, inputs, outputs = tensors.pop(key).shape
            tensors[f"{key}_blocks"] = torch.randint(
                256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8
            )
            tensors[f"{key}_scales"] = torch.randint(
                120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8
            )
        return tensors

    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    rewrite(folder, encode, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": spared})


def _as_fp8(folder):
    def encode(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            scales = (1 + torch.rand(*(size // 32 for size in tensors[key].shape))) / 1024
            tensors[key] = (tensors[key] / scales.kron(torch.ones(32, 32))).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = scales
        return tensors

    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    rewrite(folder, encode, quantization_config=config)


def compress(folder, **weights):
    """By compressed-tensors itself, as llm-compressor saves a model."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = own_class("qwen3").from_pretrained(folder)
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, tensor in model.named_parameters():
        if name.endswith("weight_scale"):
            tensor.data = (1 + torch.rand(tensor.shape)) / 2 ** (2 + weights["num_bits"])
        elif name.endswith("weight_zero_point"):
            tensor.data = torch.randint(0 if weights.get("symmetric", True) else -2, 1, tensor.shape).to(
                tensor.dtype
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))


SHIPPED = {
    "mxfp4": ("gpt_oss", _as_mxfp4),
    "fp8": ("qwen3_moe", _as_fp8),
    "compressed_int4": (
        "qwen3",
        lambda it: compress(it, num_bits=4, strategy="group", group_size=32, symmetric=False),
    ),
    "compressed_fp8": ("qwen3", lambda it: compress(it, num_bits=8, type="float", strategy="channel")),
}
