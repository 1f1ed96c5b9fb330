"""Write a random model of a real shape, a tensor at a time, with a byte tokenizer and no network.

python -m benchmarks.random_model FOLDER --shape llama3-8b --blocks 2
"""

import argparse
import copy
import json
import zlib
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from qlora_dist.models.skeleton import build_empty_model
from tests.tiny import tiny_tokenizer


def _llama(
    hidden: int, inner: int, blocks: int, heads: int, key_heads: int, vocabulary: int, **more: Any
) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 131072,
        **more,
    }


def _wrapped(model_type: str, text: dict[str, Any], **more: Any) -> dict[str, Any]:
    """With transformers' default tower, which a run on text doesn't load."""
    return {"model_type": model_type, "text_config": text, **more}


SHAPES = {
    "llama3-1b": _llama(2048, 8192, 16, 32, 8, 128256, tie_word_embeddings=True),
    "llama3-8b": _llama(4096, 14336, 32, 32, 8, 128256),
    # For one or two blocks, beside which the real LM head would be most of the work.
    "llama3-8b-blocks": _llama(4096, 14336, 32, 32, 8, 1024),
    "llama3-70b": _llama(8192, 28672, 80, 64, 8, 128256),
    "llama3-405b": _llama(16384, 53248, 126, 128, 8, 128256),
    "tinyllama-1b": _llama(2048, 5632, 22, 32, 4, 32000),
    "qwen2-0.5b": _llama(896, 4864, 24, 14, 2, 151936, model_type="qwen2", tie_word_embeddings=True),
    "smollm2-135m": _llama(576, 1536, 30, 9, 3, 49152, tie_word_embeddings=True),
    "smollm2-135m-qwen-vocabulary": _llama(576, 1536, 30, 9, 3, 151936, tie_word_embeddings=True),
    "mixtral-8x7b": _llama(4096, 14336, 32, 32, 8, 32000, model_type="mixtral"),
    # A soft cap and a window.
    "gemma2-9b": _llama(3584, 14336, 42, 16, 8, 256000, model_type="gemma2", head_dim=256),
    # LayerNorm, and an MLP with no gate.
    "pythia-6.9b": _llama(4096, 16384, 32, 32, 32, 50432, model_type="gpt_neox"),
    "qwen3.5-9b": _wrapped(
        "qwen3_5", _llama(4096, 12288, 32, 16, 4, 248320, model_type="qwen3_5_text", head_dim=256)
    ),
    "gemma3-12b": _wrapped(
        "gemma3", _llama(3840, 15360, 48, 16, 8, 262208, model_type="gemma3_text", sliding_window=1024)
    ),
    "gemma4-e4b": _wrapped(
        "gemma4",
        _llama(
            2560,
            10240,
            42,
            8,
            2,
            262144,
            model_type="gemma4_text",
            num_kv_shared_layers=18,
            final_logit_softcapping=30.0,
        ),
        vision_config={},
    ),
    "mistral3-24b": _wrapped(
        "mistral3",
        _llama(5120, 32768, 40, 32, 8, 131072, model_type="mistral", head_dim=128, sliding_window=None),
        tie_word_embeddings=False,
    ),
    "qwen3-vl-8b": _wrapped("qwen3_vl", _llama(4096, 12288, 36, 32, 8, 151936, model_type="qwen3_vl_text")),
    "smolvlm-256m": _wrapped("idefics3", _llama(576, 1536, 30, 9, 3, 49280), pad_token_id=2),
    "gpt-oss-20b": _llama(2880, 2880, 24, 64, 8, 201088, model_type="gpt_oss", num_local_experts=32),
    "qwen3-30b-a3b": _llama(2048, 6144, 48, 32, 4, 151936, model_type="qwen3_moe", head_dim=128),
    # Blocks that are cheap to quantise, between the two tables of a real vocabulary.
    "narrow": _llama(1024, 2816, 16, 8, 2, 128256),
    # The most activations for the least arithmetic.
    "thin": _llama(128, 2048, 24, 2, 1, 2048),
}
_FILE_BYTES = 2**32
# A prime, so that no two rows of a tensor repeat each other.
_POOL_ELEMENTS = 4_194_301


def write_config(folder: str | Path, shape: str, blocks: int | None = None) -> Any:
    """All that `qlora-dist plan` needs."""
    fields = copy.deepcopy(SHAPES[shape])
    text = fields.get("text_config", fields)
    text |= {"bos_token_id": 0, "eos_token_id": 2} | ({"num_hidden_layers": blocks} if blocks else {})
    config = AutoConfig.for_model(**fields, dtype="bfloat16")
    config.save_pretrained(folder)
    return config


def write_random_model(
    folder: str | Path, shape: str, blocks: int | None = None, *, hollow: bool = False
) -> Path:
    """In bfloat16. `blocks` replaces the shape's own number of them. `hollow` files hold zeros, and take no disk."""
    folder = Path(folder)
    skeleton = build_empty_model(write_config(folder, shape, blocks), torch.bfloat16)
    tiny_tokenizer().save_pretrained(folder)
    files: list[dict[str, torch.Size]] = [{}]
    for name, tensor in skeleton.named_parameters():
        if 2 * sum(size.numel() for size in files[-1].values()) >= _FILE_BYTES:
            files.append({})
        files[-1][name] = tensor.shape
    pool = (0.02 * torch.randn(_POOL_ELEMENTS, generator=torch.Generator().manual_seed(0))).bfloat16()
    weight_map: dict[str, str] = {}
    for number, shapes in enumerate(files, start=1):
        path = folder / f"model-{number:05}-of-{len(files):05}.safetensors"
        _write_file(path, shapes, None if hollow else pool)
        weight_map |= dict.fromkeys(shapes, path.name)
    index = {"metadata": {"total_size": 2 * skeleton.num_parameters()}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def _write_file(path: Path, shapes: dict[str, torch.Size], pool: torch.Tensor | None) -> None:
    # safetensors' own writer needs a whole file's tensors in memory at once.
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, size in shapes.items():
        start, end = end, end + 2 * size.numel()
        entries[name] = {"dtype": "BF16", "shape": list(size), "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        if pool is None:
            file.truncate(file.tell() + end)
            return
        for name, size in shapes.items():
            values = torch.ones_like(pool) if "norm" in name else pool.roll(zlib.crc32(name.encode()))
            for start in range(0, size.numel(), len(pool)):
                file.write(values[: size.numel() - start].view(torch.uint8).numpy().data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="llama3-8b")
    parser.add_argument("--blocks", type=int)
    arguments = parser.parse_args()
    write_random_model(arguments.folder, arguments.shape, arguments.blocks)


if __name__ == "__main__":
    main()
