"""The most used families' way through `export`: llama-server must predict as plain transformers and peft do."""

import contextlib
import io
import math
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoTokenizer, GemmaTokenizer, PreTrainedTokenizerBase

import qlora_dist
from benchmarks.census.checkpoints import load_checkpoint, write_checkpoint
from benchmarks.census.commands import run_command, summarize
from benchmarks.census.configs import full_config
from benchmarks.census.findings import Finding
from qlora_dist.engine.checks.small_model import make_tiny_config
from qlora_dist.export.llama_cpp import LlamaServerClient, find_llama_cpp, start_llama_server
from tests import tiny

GGUF_FAMILIES = (
    *("llama", "qwen2", "qwen3", "qwen3_moe", "mistral", "gemma2"),
    *("gemma3_text", "phi3", "granite", "olmo2", "gpt2"),
)
# llama.cpp gives Mistral no window, and its converter reads a field that GPT-2's default config lacks.
_AS_RELEASED: dict[str, dict] = {"mistral": {"sliding_window": None}, "gpt2": {"n_ctx": 1024}}
# Of a log-probability. llama.cpp keeps keys and values in float16, even for a file in float32.
_TOLERANCE = 0.02
# The adapter must move one by much more, or a file without it would pass.
_LEAST_EFFECT = 10 * _TOLERANCE
_COMPARED_PLACES = 12
_ROW = {"prompt": "Add 12, 7, 30, 4.", "completion": "53"}
# Enough to learn the row. A random model writes broken UTF-8, for which llama-server answers with an error.
_UPDATES = 20
# The converter knows a BPE tokenizer by its behaviour, and transformers gives any of Qwen2's its own splitting.
_TOKENIZERS = {"qwen2": "Qwen/Qwen2.5-0.5B-Instruct"}


def try_gguf(model_type: str) -> Finding:
    """Train one row, export in float32, and compare the server's likeliest tokens along a trained text."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stderr(io.StringIO()):
        try:
            return _export_and_compare(model_type, Path(name))
        except Exception as error:
            return Finding(model_type, "crash", summarize(error))


def _export_and_compare(model_type: str, folder: Path) -> Finding:
    base, run, rows = folder / "base", folder / "run", [_ROW]
    try:
        _write_base(model_type, base)
    except OSError as error:
        return Finding(model_type, "not run", f"its tokenizer can't be fetched: {summarize(error)}")
    with qlora_dist.Engine(base, dtype="float32", lora_r=4, max_length=128) as engine:
        examples = engine.encode(rows)
        for _ in range(_UPDATES):
            engine.forward_backward(examples)
            engine.optim_step(1e-2)
        engine.save(run)
    prompts = tiny.write_jsonl(folder / "prompts.jsonl", rows)
    failure, _log = run_command(
        "export", adapter=run, dataset=prompts, output_dir=folder / "gguf", gguf_type="f32"
    )
    if failure:
        return Finding(model_type, failure.verdict, failure.detail)
    plain = PeftModel.from_pretrained(load_checkpoint(model_type, base), run).eval()
    with start_llama_server(find_llama_cpp(None).server, folder / "gguf" / "model-f32.gguf", 512) as server:
        error = _largest_error(server, plain, examples[0]["input_ids"])
        with plain.disable_adapter():
            effect = _largest_error(server, plain, examples[0]["input_ids"])
    detail = (
        f"A log-probability differs from plain peft's by {error:.1e}, and from the base's by {effect:.1e}"
    )
    return Finding(
        model_type, "passes" if error <= _TOLERANCE and effect > _LEAST_EFFECT else "wrong", detail
    )


@torch.no_grad()
def _largest_error(server: LlamaServerClient, plain: PeftModel, ids: list[int]) -> float:
    expected = plain(input_ids=torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)
    return max(
        abs(math.log(probability) - expected[place, token].item())
        for place in range(len(ids) - _COMPARED_PLACES, len(ids))
        for token, probability in server.next_token_probs(ids[: place + 1]).items()
    )


def _write_base(model_type: str, folder: Path) -> None:
    folder.mkdir()
    tokenizer = (
        _sentencepiece_tokenizer(folder)
        if model_type.startswith("gemma")
        else AutoTokenizer.from_pretrained(_TOKENIZERS.get(model_type, "HuggingFaceTB/SmolLM2-135M-Instruct"))
    )
    tokenizer.chat_template = "{{ bos_token }}" * model_type.startswith("gemma") + tiny.CHAT_TEMPLATE
    config = full_config(model_type)
    config.vocab_size = len(tokenizer)
    config = make_tiny_config(config, len(tokenizer), narrow_heads=True)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        setattr(config, name, getattr(tokenizer, name))
    if "query_pre_attn_scalar" in vars(config):
        config.query_pre_attn_scalar = config.head_dim  # As llama.cpp takes it to be, but for the largest.
    config.update(_AS_RELEASED.get(model_type, {}))
    write_checkpoint(folder, model_type, config, tokenizer)


def _sentencepiece_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    """One token for each character. Gemma's converter reads it from `tokenizer.model`, which this writes."""
    import sentencepiece

    turns = tiny.SPECIAL_TOKENS[1:]
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(" ".join(row.values()) for row in tiny.sums(20)),
            model_writer=file,
            model_type="char",
            byte_fallback=True,
            control_symbols=turns,
            pad_id=3,
            minloglevel=2,
        )
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    return GemmaTokenizer(
        {pieces.id_to_piece(it): it for it in range(len(pieces))},
        bos_token="<s>",
        eos_token=turns[1],
        mask_token=turns[0],
        add_bos_token=True,
    )
