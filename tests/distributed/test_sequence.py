"""Ranks that share each row make one process's run."""

import functools
import json
import os
from pathlib import Path

import pytest

from qlora_dist.distributed.sequence_parallel import count_kv_head_repeats
from tests import reference as plain
from tests import tiny
from tests.families import save_family
from tests.gpu.checks import needs_deepspeed
from tests.losses import test_preference_runs as preferences
from tests.ranks import Job, as_argv, train
from tests.runtime import faults
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

SYSTEM_PROMPT = "You add numbers. Write the sum out, and then give its value."


def record_shapes(folder):
    """In each training pass: the tokens that a rank's embedding sees, and the tokens and heads of its attention."""
    import torch

    from qlora_dist.engine.forward import LogProbModel
    from qlora_dist.models import attention

    attend, local_shard = attention.attend, LogProbModel._local_shard
    seen = {}

    def noting_part(scorer, row):
        seen["own"] = (part := local_shard(scorer, row)).shape[1]
        return part

    def noting_attention(query, *rest, **others):
        if torch.is_grad_enabled() and attention.get_forward_context().sp_group:
            with Path(folder, os.environ["RANK"]).open("a") as file:
                print(json.dumps([seen["own"], query.shape[2], query.shape[1]]), file=file)
        return attend(query, *rest, **others)

    attention.attend, LogProbModel._local_shard = noting_attention, noting_part


def train_sharing(folder, ranks, count, heads=4, **flags):
    """Asserts that every rank had its share of each row's tokens, and of the heads."""
    (shapes := folder / "shapes").mkdir(parents=True)
    before = functools.partial(record_shapes, shapes)
    outcome = train(folder / "run", ranks, before=before, sequence_parallel=count, **flags).succeeded()
    assert f"sequence parallel over {count}" in outcome.console and "Switched off" not in outcome.console
    for rank in range(ranks):
        passes = [json.loads(line) for line in (shapes / str(rank)).read_text().splitlines()]
        assert all(
            (own, own_heads) == (-(-whole // count), -(-heads // count)) for own, whole, own_heads in passes
        )
    assert any(whole % count for _, whole, _ in passes), "no length failed to divide"
    return outcome


def assert_same_run(outcome, expected):
    for name in ("loss", "grad_norm", "eval_loss"):
        assert outcome.column(name) and outcome.column(name) == pytest.approx(
            expected.column(name), abs=1e-4
        ), name


@pytest.mark.parametrize(
    ("ranks", "count", "flags"),
    sweep(
        [
            (2, 2, {"strategy": "ddp"}),
            (4, 4, {"strategy": "fsdp", "gradient_checkpointing": True}),  # More ranks than key heads.
            (4, 2, {"strategy": "hsdp"}),
            pytest.param(2, 2, {"strategy": "zero3"}, marks=needs_deepspeed),
            pytest.param(2, 2, {"strategy": "zero2"}, marks=needs_deepspeed),
            (2, 2, {"strategy": "fsdp1"}),
            (2, 2, {"lora_r": 0, "learning_rate": 1e-3}),
        ],
        usual=[(2, 2, {"strategy": "ddp"}), (2, 2, {"strategy": "zero3"})],
    ),
    ids=str,
)
def test_it_equals_plain_transformers_and_peft(base, tmp_path, ranks, count, flags):
    flags = {**base, **flags, "max_steps": 4}
    plain.train_plainly(flags).check(train_sharing(tmp_path, ranks, count, **flags))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "config", "flags"),
    [
        # Nine heads in groups of three, as SmolLM2 has, and a window that ends inside the shared prefix.
        (
            "mistral",
            {"sliding_window": 48, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 8},
            {"system_prompt": SYSTEM_PROMPT, "train_tokens": "<|im_end|>", "report_prompts": 2},
        ),
        ("gemma2", {}, {"packing": True, "max_length": 160, "neftune_noise_alpha": 5}),
        pytest.param("gpt_oss", {}, {"system_prompt": SYSTEM_PROMPT}, marks=pytest.mark.exhaustive),
    ],
    ids=["a tree, a window and odd heads", "packing, NEFTune and soft caps", "sinks and experts"],
)
def test_it_equals_one_process(base, tmp_path, family, config, flags):
    model = save_family(tmp_path / "model", family, **config)
    flags = {**base, **flags, "base_model": model, "max_steps": 3, "gradient_checkpointing": True}
    heads = config.get("num_attention_heads", 4)
    assert_same_run(
        train_sharing(tmp_path, 2, 2, heads, **flags), train(tmp_path / "alone", **flags).succeeded()
    )


@pytest.mark.exhaustive
def test_a_resume_may_change_it(base, tmp_path):
    flags = {**base, "save_steps": 2, "per_device_batch_size": None}
    for ranks, count, last in ((2, 2, 3), (4, 4, 5)):
        kill = faults.in_update(last, faults.send("SIGKILL"))
        outcome = train(tmp_path, ranks, before=kill, sequence_parallel=count, **flags)
        assert outcome.codes == [-9] * ranks and f"sequence parallel over {count}" in outcome.console
    resumed = train(tmp_path, 2, **flags).succeeded()
    assert (
        "checkpoint-4, saved by fsdp on 4 rank(s)" in resumed.console and "shared by" not in resumed.console
    )
    plain.train_plainly(flags).check(resumed)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", preferences.OBJECTIVES)
def test_every_objective(base, tmp_path, name):
    objective, own = preferences.OBJECTIVES[name]
    make = tiny.pairs if objective == "dpo" else tiny.labelled_answers
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", make(9))
    flags = {**base, **own, "dataset": rows, "eval_dataset": rows, "max_steps": 3}
    shared = preferences.train(objective, tmp_path / "shared", 2, sequence_parallel=2, **flags).succeeded()
    assert "sequence parallel over 2" in shared.console
    preferences.assert_same_run(shared, preferences.train(objective, tmp_path / "alone", **flags).succeeded())


def test_evaluate_takes_it(base):
    flags = {
        "base_model": base["base_model"],
        "dataset": base["eval_dataset"],
        "dtype": "float32",
    }
    alone, shared = (
        Job(["evaluate", *as_argv(**flags, sequence_parallel=ranks), "--json"], ranks).wait().succeeded()
        for ranks in (1, 2)
    )
    assert "sequence parallel over 2" in shared.console
    assert json.loads(shared.stdout)["eval_loss"] == pytest.approx(
        json.loads(alone.stdout)["eval_loss"], abs=1e-5
    )


@pytest.mark.parametrize(
    ("family", "ranks", "flags", "message"),
    [
        ("llama", 1, {}, "doesn't divide the run's 1 rank(s)"),
        ("llama", 2, {"fast_path": False}, "it runs without the fast path"),
        ("hybrid", 2, {}, "its recurrent layers need each example whole"),
    ],
)
def test_what_it_cannot_serve_is_refused_before_loading(base, tmp_path, family, ranks, flags, message):
    flags = {**base, **flags, "base_model": save_family(tmp_path / "model", family)}
    outcome = train(tmp_path / "run", ranks, sequence_parallel=2, **flags)
    assert (
        outcome.codes == [2] * ranks and message in outcome.console and "base weights" not in outcome.console
    )


@pytest.mark.parametrize("ranks", range(2, 17))
def test_each_query_head_meets_its_own_key_head(ranks):
    for heads, key_heads in ((32, 8), (9, 3), (28, 4), (14, 2), (16, 1), (12, 12)):
        keys = [
            head for head in range(key_heads) for _ in range(count_kv_head_repeats(heads, key_heads, ranks))
        ]
        own_queries, own_keys = -(-heads // ranks), -(-len(keys) // ranks)
        for head in range(heads):
            rank, place = divmod(head, own_queries)
            assert keys[rank * own_keys + place // (own_queries // own_keys)] == head // (heads // key_heads)
