"""Rows with one prompt stay on one side of the split."""

import re

import pytest

from qlora_dist.errors import InputError
from tests.data.runs import assistant, user


def asked(prepare, store):
    return [re.search(r"Q\d+", it)[0] for it in prepare.show(store)]


def answered(question, answer):
    return {"prompt": f"Q{question}?", "completion": f"answer {answer}"}


def in_turns(question, answer):
    return {"messages": [user(f"Q{question}?"), assistant(f"{answer}"), user("Why?"), assistant("So.")]}


def after_a_greeting(question, answer):
    return {"messages": [user("Hi"), assistant("Hello"), user(f"Q{question}?"), assistant(f"{answer}")]}


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        (answered, {}),
        (answered, {"completion_only": False}),
        (answered, {"prompt_template": "alpaca", "completion_only": False}),
        (in_turns, {}),
        (after_a_greeting, {}),
    ],
)
def test_no_held_out_question_is_trained_on(prepare, row, flags):
    rows = [row(question, answer) for answer in range(3) for question in range(10)]
    data = prepare(rows, eval_fraction=0.2, **flags)
    assert (len(data.eval), data.summary["eval"]["in_train"]) == (6, 0)
    assert set(asked(prepare, data.eval)).isdisjoint(asked(prepare, data.train))
    by_row = prepare(rows, eval_fraction=0.2, **flags, rules=2)
    leaked = [it for it in asked(prepare, by_row.eval) if it in asked(prepare, by_row.train)]
    assert by_row.summary["eval"]["in_train"] == len(leaked) > 0


def test_a_prompt_stays_on_one_side_across_sources(prepare):
    mix = [
        prepare.write("a.jsonl", [answered(it, 0) for it in range(20)]),
        prepare.write("b.jsonl", [answered(it, 1) for it in reversed(range(10, 30))]),
    ]
    data = prepare(mix, eval_fraction=0.2)
    assert set(asked(prepare, data.eval)).isdisjoint(asked(prepare, data.train))
    assert (data.eval.origins["source"] == 0).sum() == 4 <= (data.eval.origins["source"] == 1).sum()


def test_rows_that_all_ask_something_else_are_split_as_by_row(prepare):
    rows = [answered(it, 0) for it in range(30)]
    assert len({prepare(rows, eval_fraction=0.2, rules=it).eval_fingerprint for it in (2, 3)}) == 1


def test_something_is_held_out_and_something_is_left(prepare):
    assert len(prepare([answered(it % 2, it) for it in range(20)], eval_fraction=0.05).eval) == 10
    with pytest.raises(InputError, match="rows with one prompt stay together"):
        prepare([answered(0, it) for it in range(10)], eval_fraction=0.2)
