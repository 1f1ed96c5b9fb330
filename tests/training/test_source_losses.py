"""Each source of --eval_dataset gets its own loss."""

import gzip
import json

import pytest
from peft import PeftModel

import qlora_dist
from qlora_dist.config.settings import Settings
from qlora_dist.engine.core import EngineCore
from qlora_dist.errors import InputError
from qlora_dist.tools.inspect import tokenize_without_weights
from qlora_dist.training.held_out import name_source_losses
from tests import reference as plain
from tests import tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def files(tmp_path):
    labels = [{name: row[name] for name in ("prompt", "completion")} for row in tiny.labelled(4)]
    return {
        "sums": tiny.write_jsonl(tmp_path / "sums.jsonl", tiny.sums(5, seed=1)),
        "labels": tiny.write_jsonl(tmp_path / "labels.jsonl", labels),
    }


def test_each_is_that_of_plain_peft_from_one_pass_and_may_choose_the_best(base, files, tmp_path, monkeypatch):
    scored, log_probs = [], EngineCore.log_probs

    def counting(engine, groups, *arguments, **options):
        scored.append(len(groups))
        return log_probs(engine, groups, *arguments, **options)

    monkeypatch.setattr(EngineCore, "log_probs", counting)
    flags = base | {"eval_dataset": list(files.values()), "eval_steps": 3, "output_dir": tmp_path / "run"}
    with pytest.raises(InputError, match="eval_sums_loss, eval_labels_loss"):
        qlora_dist.finetune(**flags, metric_for_best_model="eval_other_loss")
    run = qlora_dist.finetune(**flags, metric_for_best_model="eval_labels_loss")
    assert scored == [9, 9]

    model = PeftModel.from_pretrained(plain.load_base(base["base_model"]), run.output_dir)
    expected = {
        f"{name}_loss": plain.held_out_loss(model, base | {"eval_dataset": it}) for name, it in files.items()
    }
    assert run.eval_metrics == pytest.approx(expected, abs=1e-4)
    lines = [line for line in run.history if "eval_labels_loss" in line]
    assert run.best_step == min(lines, key=lambda it: it["eval_labels_loss"])["step"] and len(lines) == 2
    page = (run.output_dir / "report.html").read_text()
    assert all(f"<b>{it:.4f}</b>held-out {name}" in page for name, it in run.eval_metrics.items())
    again = qlora_dist.evaluate(
        run.output_dir, eval_dataset=flags["eval_dataset"], cache_dir=base["cache_dir"]
    )
    assert again.eval_metrics == pytest.approx(expected, abs=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("objective", ["dpo", "distill"])
def test_another_objectives_is_that_of_the_source_alone(base, tmp_path, objective):
    def write(name, rows):
        pairs = [{"prompt": it["prompt"], "chosen": it["completion"], "rejected": "no"} for it in rows]
        return tiny.write_jsonl(tmp_path / f"{name}.jsonl", pairs if objective == "dpo" else rows)

    sources = {name: write(name, tiny.sums(4, seed)) for seed, name in enumerate(("one", "two"), start=1)}
    flags = base | {"dataset": write("train", tiny.sums(9)), "eval_dataset": list(sources.values())}
    flags |= (
        {"teacher_model": base["base_model"], "teacher_quantization": "none", "lmbda": 0}
        if objective == "distill"
        else {}
    )
    run = qlora_dist.finetune(**flags, objective=objective, output_dir=tmp_path / "run")
    for name, path in sources.items():
        alone = qlora_dist.evaluate(run.output_dir, path, cache_dir=base["cache_dir"])
        assert run.eval_metrics[f"{name}_loss"] == pytest.approx(alone.eval_loss, abs=1e-5)


def test_names_are_short_and_distinct(base, tmp_path):
    def write(name):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        text = "".join(json.dumps(row) + "\n" for row in tiny.sums(4)).encode()
        path.write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
        return str(path)

    sliced = write("sliced.jsonl")
    sources = [
        write("math/test.jsonl"),
        write("code/test.jsonl"),
        write("v1.2 <b>.jsonl.gz"),
        {"path": sliced, "limit": 1},
        {"path": sliced, "limit": 2},
        write("folder/validation.jsonl").removesuffix("/validation.jsonl"),
    ]
    settings = Settings.from_flat(base | {"eval_dataset": sources, "cache_dir": str(base["cache_dir"])})
    _, data = tokenize_without_weights(settings)
    names = ["math_test", "code_test", "v1.2_b", "sliced", "sliced_2", "folder"]
    assert list(name_source_losses(settings, data, data.eval).values()) == [f"{it}_loss" for it in names]
    assert name_source_losses(settings, data, data.train) == {}
