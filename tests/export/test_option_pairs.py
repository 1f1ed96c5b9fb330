"""What is saved is what was trained: for each pair of options, plain peft and the merge have the run's loss."""

import itertools
from typing import NamedTuple

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from qlora_dist.export.merge import merge_adapter
from tests import reference, tiny
from tests.export.adapters import load_merged
from tests.ranks import train
from tests.sweeps import sweep


class Options(NamedTuple):
    quantization: str
    adds_tokens: int
    has_first_adapter: int
    uses_dora: int
    saved_modules: str | None
    is_tied: int
    packs: int


RUNS = [
    Options("nf4", 1, 1, 0, "lm_head,down_proj", 1, 1),
    Options("nf4", 0, 0, 1, None, 0, 0),
    Options("fp4", 1, 0, 1, None, 1, 0),
    Options("fp4", 0, 1, 0, "embed_tokens,lm_head", 0, 1),
    Options("none", 1, 1, 1, None, 0, 1),
    Options("none", 0, 0, 0, "embed_tokens", 1, 0),
    Options("int8", 1, 1, 0, "embed_tokens,down_proj", 0, 0),
    Options("int8", 0, 0, 0, None, 1, 1),
    Options("nf4", 1, 0, 1, "lm_head,input_layernorm", 0, 1),
]


def test_the_runs_have_every_allowed_pair():
    rows = [(run.quantization, *map(bool, run[1:])) for run in RUNS]
    choices = [("nf4", "fp4", "int8", "none"), *[(False, True)] * 6]
    lacking = [
        (Options._fields[a], Options._fields[b], pair)
        for a, b in itertools.combinations(range(len(choices)), 2)
        for pair in itertools.product(choices[a], choices[b])
        if pair not in {(row[a], row[b]) for row in rows}
    ]
    assert lacking == [("quantization", "uses_dora", ("int8", True))]


def with_tags(path, count, seed):
    rows = [{**row, "completion": f"<calc>{row['completion']}</calc>"} for row in tiny.sums(count, seed)]
    return tiny.write_jsonl(path, rows)


def load_plainly(folder, base_model, options):
    """As the run's warning says to. peft has no int8 like ours, so it gets the dequantised base."""
    if options.quantization == "int8":
        model = reference.load_base(base_model, quantization="none")
        for name, weight in model.named_parameters():
            if "_proj" in name:
                top = weight.data.half().abs().amax(dim=1, keepdim=True).float()
                weight.data = (weight.data.half() * (127 / top)).round() * (top / 127)
    else:
        skipped = ["down_proj", "lm_head"] if "down_proj" in (options.saved_modules or "") else None
        model = reference.load_base(
            base_model, quantization=options.quantization, llm_int8_skip_modules=skipped
        )
    model.resize_token_embeddings(len(AutoTokenizer.from_pretrained(folder)), mean_resizing=False)
    return PeftModel.from_pretrained(model, folder).eval()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    sweep([(run,) for run in RUNS], usual=[(RUNS[0],), (RUNS[2],)]),
    ids=lambda run: "-".join(map(str, run)),
)
def test_plain_peft_and_the_merge_have_the_runs_eval_loss(options, base, tmp_path):
    model = tiny.save_tiny_model(tmp_path / "base", vocab_size=259, tie_word_embeddings=bool(options.is_tied))
    flags = {
        **base,
        "base_model": model,
        "dataset": with_tags(tmp_path / "train.jsonl", 14, seed=0),
        "eval_dataset": with_tags(tmp_path / "eval.jsonl", 3, seed=1),
        "quantization": options.quantization,
        "max_steps": 2,
        "warmup_steps": 0,
        "learning_rate": 2e-2,
        **({"packing": True, "max_length": 200, "per_device_batch_size": None} if options.packs else {}),
    }
    lora = {"use_dora": bool(options.uses_dora), "lora_modules_to_save": options.saved_modules}
    tokens = "<calc>,</calc>" if options.adds_tokens else None
    if options.has_first_adapter:
        train(tmp_path / "first", **flags, **lora, train_tokens=tokens and "</calc>").succeeded()
        lora = {"init_adapter": tmp_path / "first"}
        tokens = tokens and "<calc>"
    # Saved modules that grow by a new token are the hardest to shard.
    layout = {"ranks": 2, "strategy": "fsdp"} if tokens == "<calc>" and options.saved_modules else {}
    run = train(tmp_path / "run", **layout, **flags, **lora, train_tokens=tokens).succeeded()
    merge_adapter(run.folder, tmp_path / "merged", dtype="float32")

    needs_skipping = options.quantization == "nf4" and "down_proj" in (options.saved_modules or "")
    assert ("llm_int8_skip_modules=['down_proj', 'lm_head']" in run.console) == needs_skipping
    models = {
        run.folder: load_plainly(run.folder, model, options),
        tmp_path / "merged": load_merged(tmp_path / "merged"),
    }
    for folder, loaded in models.items():
        examples = reference.encode(folder, flags["eval_dataset"])
        assert ({259, 260} <= set(examples[0][0].tolist())) == bool(options.adds_tokens)
        with torch.no_grad():
            assert reference.mean_loss(loaded, examples).item() == pytest.approx(
                run.result["eval_loss"], abs=1e-4
            )
