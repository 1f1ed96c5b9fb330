"""Checkpoints that ship quantised, read a few rows at a time."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, LlamaConfig

from qlora_dist.config.settings import Settings
from qlora_dist.errors import InputError
from qlora_dist.export.fold import DequantizedWeights
from qlora_dist.models import weight_files
from qlora_dist.models.load import WeightReader, load_quantized_weight
from qlora_dist.models.quant_formats import dequantize, dequantize_experts
from qlora_dist.models.quantize import SingleRankGroup
from qlora_dist.models.skeleton import build_empty_model
from qlora_dist.models.weight_files import WeightFiles
from tests import tiny
from tests.hub_layouts import CONFIGS, SHIPPED, compress, load_own_class, rewrite, save_checkpoint


def open_reader(folder):
    config = AutoConfig.from_pretrained(folder)
    skeleton = build_empty_model(config, torch.float32)
    return WeightReader(WeightFiles([folder / "model.safetensors"], config), skeleton), skeleton


def assert_reads_as_transformers(folder, name):
    reader, skeleton = open_reader(folder)
    expected = load_own_class(folder, name).state_dict()
    for key, tensor in skeleton.named_parameters():
        start = tensor.numel() * 2 // 3
        stop = min(start + 5, tensor.numel())
        assert reader.read_tensor(key).equal(expected[key]), key
        assert reader.read(key, start, stop).equal(expected[key].flatten()[start:stop]), key
    assert reader.unused_keys() == []


@pytest.mark.parametrize("name", SHIPPED)
def test_each_format_reads_as_in_transformers(tmp_path, name):
    save_checkpoint(tmp_path, name)
    assert_reads_as_transformers(tmp_path, name)


@pytest.mark.parametrize(
    "weights",
    [
        {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False},
        {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 32]},
        {"num_bits": 8, "strategy": "tensor"},
    ],
    ids=str,
)
def test_a_tall_compressed_weight_is_decoded_in_parts(tmp_path, weights, monkeypatch):
    tiny.save_tiny_model(tmp_path, "qwen3", dtype=torch.float32, intermediate_size=1024, head_dim=32)
    compress(tmp_path, **weights)
    assert_reads_as_transformers(tmp_path, "qwen3")
    decode, rows = weight_files._dequantize_compressed, []
    monkeypatch.setattr(
        weight_files, "_dequantize_compressed", lambda *it: rows.append(it[-1][0]) or decode(*it)
    )
    open_reader(tmp_path)[0].read("model.layers.0.mlp.up_proj.weight", 600 * 64, 601 * 64)
    assert rows == [256]


@pytest.mark.parametrize(
    ("shape", "scales", "block"),
    [
        ((512, 200), (4, 2), [128, 128]),
        ((300, 64), (3, 1), [128, 128]),
        ((512, 8), (512, 1), None),
        ((8, 8), (), None),
    ],
    ids=["a narrow last block", "a short last block", "for each row", "for the tensor"],
)
def test_fp8_scales_reach_their_own_values(tmp_path, shape, scales, block):
    codes, scales = torch.randn(shape).to(torch.float8_e4m3fn), 1 + torch.rand(scales)
    tensors = {"a.weight": codes, "a.weight_scale_inv": scales, "a.activation_scale": torch.ones(())}
    save_file(tensors, tmp_path / "file")
    config = LlamaConfig(quantization_config={"quant_method": "fp8", "weight_block_size": block})
    files = WeightFiles([tmp_path / "file"], config)
    expected = codes.float() * (scales.kron(torch.ones(block))[: shape[0], : shape[1]] if block else scales)
    assert files.shapes == {"a.weight": list(shape)} and files.dtype("a.weight") == torch.bfloat16
    assert files.read("a.weight", slice(shape[0] - 3, shape[0])).equal(expected[-3:])


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({"quant_method": "awq"}, "stored as awq"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes' 8 bits"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "rotated"),
    ],
)
def test_other_formats_are_refused_by_their_config(stored, cause):
    with pytest.raises(InputError, match=cause):
        weight_files.checkpoint_quant_method(LlamaConfig(quantization_config=stored), "model")


def save_in_four_bits(folder, name):
    """A mixture's experts are stored one at a time, and fused while loading."""
    if name == "mxfp4":
        return save_checkpoint(folder, name)
    if name == "int4 experts":
        tiny.save_tiny_model(folder, "qwen3_moe", shape=CONFIGS["qwen3_moe"])
    else:
        tiny.save_tiny_model(folder, "qwen3")
    kind = name.split()[0]
    group = {"int4": 32, "nvfp4": 16}[kind]

    def encode(tensors):
        for key in [key for key in tensors if key.endswith(("gate_proj.weight", "up_proj.weight"))]:
            rows, width = tensors.pop(key).shape
            codes = torch.randint(256, (rows, width // 2), dtype=torch.uint8)
            scales = 1 + torch.rand(rows, width // group)
            if kind == "int4":
                parts = {"packed": codes.view(torch.int32), "scale": scales.half() / 64}
                parts["shape"] = torch.tensor([rows, width])
            else:
                parts = {"packed": codes, "scale": scales.to(torch.float8_e4m3fn)}
                parts["global_scale"] = torch.tensor([64.0])
            tensors |= {f"{key}_{part}": it for part, it in parts.items()}
        return tensors

    weights = {"num_bits": 4, "group_size": group, "strategy": "group"}
    weights |= {"type": "float", "strategy": "tensor_group"} if kind == "nvfp4" else {}
    config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized" if kind == "int4" else "nvfp4-pack-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
    }
    return rewrite(folder, encode, quantization_config=config)


@pytest.mark.parametrize("name", ["mxfp4", "int4 experts", "nvfp4"])
def test_four_bits_are_held_with_their_values_in_about_their_size(tmp_path, name):
    save_in_four_bits(tmp_path, name)
    kind = weight_files.native_4bit_format(AutoConfig.from_pretrained(tmp_path))
    reader, skeleton = open_reader(tmp_path)
    held = [key for key, _ in skeleton.named_parameters() if reader.native_4bit_keys(key)]
    assert kind == name.split()[0] and len(held) >= 2
    for key in held:
        module = skeleton.get_submodule(key.rpartition(".")[0])
        for dtype in (torch.float32, torch.bfloat16):
            packed, state = load_quantized_weight(
                reader, key, module, kind, dtype, torch.device("cpu"), SingleRankGroup()
            )
            expected = reader.read_tensor(key).to(dtype)
            assert dequantize(packed, state).equal(expected), key
            assert dequantize_experts(packed, state, range(1, 3)).equal(expected[1:3])
            assert 8 * packed.nbytes / expected.numel() == {"mxfp4": 4.25, "int4": 4.5, "nvfp4": 6}[kind]


def test_a_run_of_an_earlier_release_goes_on_in_nf4_and_merges_into_that(tmp_path):
    folder = save_checkpoint(tmp_path / "base", "mxfp4")
    config = AutoConfig.from_pretrained(folder)
    settings = Settings.from_flat({"base_model": folder, "dataset": "-"})
    assert [weight_files.resolve_quantization(config, settings.replace(rules=it)) for it in (2, 3)] == [
        "nf4",
        "mxfp4",
    ]
    reader, skeleton = open_reader(tmp_path / "base")
    key = "model.layers.0.mlp.experts.down_proj"
    rounded, kept = (DequantizedWeights(reader, skeleton, it).read_as_trained(key) for it in ("nf4", "mxfp4"))
    assert kept.equal(reader.read_tensor(key)) and not rounded.allclose(kept, atol=1e-3)


def test_codes_are_never_taken_for_values(tmp_path):
    save_checkpoint(tmp_path, "fp8")
    rewrite(tmp_path, dict, quantization_config=None)
    with pytest.raises(InputError, match=r"stored in torch\.float8_e4m3fn"):
        open_reader(tmp_path)[0].read_tensor("model.layers.0.self_attn.q_proj.weight")
