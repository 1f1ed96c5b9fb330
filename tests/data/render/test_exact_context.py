"""--exact_context: a conversation becomes as few examples as give each answer its context at inference."""

import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from qlora_dist.data.batch import GlobalBatchSampler
from qlora_dist.errors import InputError
from tests import reference as plain
from tests.data.runs import TOOLS, TRL_TEMPLATES, assistant, call, result, user
from tests.ranks import command, train
from tests.tiny import write_jsonl


def reasoned(label, turns):
    pairs = [(user(f"{label}{n}?"), assistant(f"a{n}", reasoning_content=f"r{n}")) for n in range(turns)]
    return {"messages": [message for pair in pairs for message in pair]}


def written(n):
    return f"<think>\nr{n}\n</think>\n\na{n}<|im_end|>"


@pytest.fixture
def exact(prepare):
    return lambda rows, **flags: prepare(rows, **{"chat_template": "qwen3", **flags})


def conversations(store):
    return np.split(np.arange(len(store)), np.flatnonzero(~store.continues)[1:])


@pytest.mark.parametrize("turns", [3, 12])
def test_each_answer_is_learned_once_unless_the_flag_says_otherwise(prepare, exact, caplog, turns):
    store = exact([reasoned("q", turns)]).train
    assert [prepare.answers(it) for it in store] == [[written(n)] for n in range(turns)]
    assert prepare.show(store)[-1].count("<think>") == 1
    assert "--exact_context" not in caplog.text
    assert len(exact([reasoned("q", turns)], exact_context=False).train) == 1
    assert "With --exact_context false" in caplog.text
    assert len(exact([reasoned("q", turns)], rules=2).train) == 1


def test_answers_that_the_template_keeps_share_an_example(prepare, exact):
    ask = assistant("", reasoning_content="look", tool_calls=[call(1, city="Oslo")])
    first, second = reasoned("q", 2)["messages"][1::2]
    messages = [
        user("q"),
        ask,
        result(1, "rain"),
        first,
        user("r"),
        {**first, "weight": 0},
        user("s"),
        second,
    ]
    store = exact([{"messages": messages, "tools": TOOLS}]).train
    assert [len(prepare.answers(it)) for it in store] == [2, 1]


@pytest.mark.parametrize("template", ["chatml", "phi3", "qwen3_training", "llama3_1_v2"])
def test_a_template_that_rewrites_nothing_gives_the_same_tokens(exact, template):
    rows = [{"messages": [user("q"), assistant("a"), user("r"), assistant("b")]}]
    rows += [{"messages": rows[0]["messages"][:3]}]
    assert (
        len({exact(rows, chat_template=template, exact_context=it).fingerprint for it in (True, False)}) == 1
    )


def test_limit_weight_and_held_out_rows_take_conversations_whole(prepare, exact):
    path = prepare.write("chats.jsonl", [reasoned(label, 3) for label in "abcdefg"])
    data = exact([{"path": path, "limit": 5, "weight": 2.5}], eval_fraction=0.2)
    assert [len(it) for it in conversations(data.train)] == [3] * 10
    assert [len(it) for it in conversations(data.eval)] == [3]
    twice = exact([{"path": path, "limit": 1, "weight": 2}, {"path": path, "limit": 1}])
    assert [len(it) for it in conversations(twice.train)] == [3] * 3


def test_the_length_limit_applies_to_each_example(prepare, exact):
    long_first = reasoned("q", 3)
    long_first["messages"][1]["reasoning_content"] = "r" * 200
    data = exact([reasoned("p", 5), long_first], max_length=110, overlong="drop")
    assert [len(it) for it in conversations(data.train)] == [3, 2]
    assert (data.summary["overlong"], data.summary["dropped_overlong"]) == (2, 3)


def test_refusals(exact):
    with pytest.raises(InputError, match="251 answers, over the limit of 250"):
        exact([reasoned("q", 251)])
    with pytest.raises(InputError, match="--completion_only is false"):
        exact([reasoned("q", 2)], completion_only=False, exact_context=True)
    with pytest.raises(InputError, match=r"(?s)reasoning of an earlier answer.*--exact_context false"):
        exact([reasoned("q", 2)], completion_only=False)
    with pytest.raises(InputError, match="--exact_context applies only to"):
        exact([{"text": "plain"}], exact_context=True)


@pytest.mark.parametrize("packs", [False, True])
def test_a_conversation_counts_once_and_stays_in_one_update(exact, packs):
    data = exact([reasoned(label, 1 + n % 4) for n, label in enumerate("abcdefghij")])
    store, groups = data.train, conversations(data.train)
    pack_to = data.max_length if packs else None
    schedule = GlobalBatchSampler(store.lengths, 3, 7, pack_to, continues=store.continues)
    as_rows = GlobalBatchSampler(np.array([store.lengths[it].max() for it in groups]), 3, 7, pack_to)
    assert schedule.steps_per_epoch == as_rows.steps_per_epoch
    for step in range(2 * schedule.steps_per_epoch):
        assert schedule.examples(step) == [
            example for row in as_rows.examples(step) for example in groups[row]
        ]


def one_answer_at_a_time(tokenizer, row):
    """Each answer's ids after those of its generation prompt, with that prompt's length."""
    template = (TRL_TEMPLATES / "qwen3.jinja").read_text()
    for n in range(len(row["messages"]) // 2):
        prompt = tokenizer.apply_chat_template(
            row["messages"][: 2 * n + 1], chat_template=template, add_generation_prompt=True
        )["input_ids"]
        yield torch.tensor(prompt + tokenizer.encode(written(n))), len(prompt)


@pytest.mark.slow
def test_real_ranks_learn_what_plain_peft_learns_one_answer_at_a_time(base, tmp_path):
    rows = [reasoned(label * 9, 1 + n % 4) for n, label in enumerate("abcdefg")]
    flags = {
        **base,
        "dataset": write_jsonl(tmp_path / "train.jsonl", rows[:5]),
        "eval_dataset": write_jsonl(tmp_path / "eval.jsonl", rows[5:]),
        "quantization": "none",
        "global_batch_size": 3,
        "max_steps": 3,
        "warmup_steps": 0,
        "weight_decay": 0,
        "lr_scheduler_type": "constant",
    }
    run = train(tmp_path / "run", 2, **flags, strategy="fsdp", chat_template="qwen3")
    run.succeeded()

    tokenizer = AutoTokenizer.from_pretrained(base["base_model"])
    answers = [list(one_answer_at_a_time(tokenizer, row)) for row in rows]
    model = plain.load_base(base["base_model"], quantization="none")
    torch.manual_seed(42)
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=flags["learning_rate"], weight_decay=0)
    orders = [np.random.default_rng([42, epoch]).permutation(5) for epoch in range(2)]
    losses, norms = [], []
    for update in (orders[0][:3], orders[0][3:], orders[1][:3]):
        loss = plain.mean_loss(model, [answer for row in update for answer in answers[row]])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    eval_loss = plain.mean_loss(model.eval(), answers[5] + answers[6]).item()

    assert run.column("loss") == pytest.approx(losses, abs=1e-4, rel=0)
    assert run.column("grad_norm") == pytest.approx(norms, abs=1e-4, rel=0)
    assert run.result["eval_loss"] == pytest.approx(eval_loss, abs=1e-4, rel=0)
    assert "The saved tokenizer gives the ids that were trained on" in run.console
    asked = {"dataset": flags["eval_dataset"], "cache_dir": base["cache_dir"], "json": True}
    evaluated = command("evaluate", adapter=run.folder, **asked).succeeded()
    assert json.loads(evaluated.stdout)["eval_loss"] == pytest.approx(eval_loss, abs=1e-4, rel=0)
