"""The built-in scores, users' functions and the intervals."""

import numpy as np
import pytest
from sacrebleu import sentence_chrf

from qlora_dist import InputError
from qlora_dist.config.evaluation import EvaluationSettings
from qlora_dist.data.questions import Question, with_own_columns
from qlora_dist.scoring.comparison import Comparison
from qlora_dist.scoring.metrics import Metric, load_metrics, try_metrics


def question(expected, **row):
    return Question("rows.jsonl, line 3", row, [1], expected, 1)


@pytest.mark.parametrize(
    ("name", "answer", "expected", "score"),
    [
        ("exact_match", " billing\n", "billing", 1),
        ("exact_match", "Billing", "billing", 0),
        ("exact_match", "<think>\nhm\n</think>\n\nbilling", "<think>\n\n</think>billing", 1),
        ("final_number", "3 times 6 is $1,018.00.", "So 2.\n#### 1018", 1),
        ("final_number", "#### 18\nQuestion 2: 5 apples", "18", 1),
        ("final_number", "It falls to -$5", "#### -5", 1),
        ("final_number", "It is 10-5", "-5", 0),
        ("final_number", "1,2,30", "30", 1),
        ("final_number", "about .50", "0.5", 1),
        ("final_number", "none", "none", 0),
        ("json_match", '```json\n{"b": [1.0], "a": null}\n```', '{"a":null,"b":[1]}', 1),
        ("json_match", '{"a": true}', '{"a": 1}', 0),
        ("json_match", '{"a": "1"}', '{"a": 1}', 0),
        ("json_match", "12345678901234567891", "12345678901234567892", 0),
        ("json_match", "[" * 100_000, "[]", 0),
        ("json_match", "{", "{", 0),
        ("json_match", '<tool_call>{"a":1}</tool_call>', '<tool_call>\n{"a": 1}\n</tool_call>', 1),
        ("chrf", "the cat sat", "a cat sits", sentence_chrf("the cat sat", ["a cat sits"]).score / 100),
        ("chrf", "", "a cat", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_built_in_score(name, answer, expected, score):
    assert Metric(name).score(answer, question(expected)) == score


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "def mine(answer, row): return row['gold']",
            r"line 3 and the answer 'x'.*KeyError: 'gold' \(own.py, line 1",
        ),
        ("def mine(answer): return 1", "takes 1 positional argument"),
        ("def mine(answer, row): return None", "returned None"),
        ("def mine(answer, row): return float('nan')", "returned nan"),
        ("def other(answer, row): return 1", "has no function mine"),
        ("import not_installed", "can't be imported: ModuleNotFoundError"),
        ("def mine(", "can't be imported: SyntaxError"),
    ],
)
def test_a_function_that_fails_is_found_before_training(tmp_path, source, message):
    (tmp_path / "own.py").write_text(source)
    with pytest.raises(InputError, match=message):
        try_metrics(load_metrics({"mine": f"{tmp_path}/own.py:mine"}, {}), [question("x")])


def test_a_score_that_no_answer_could_reach_is_refused():
    with pytest.raises(InputError, match="2 of 2 rows: their own answers hold no number"):
        try_metrics([Metric("final_number")], [question("yes"), question("no")])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"eval_metric": "accuracy"}, "that is exact_match"),
        ({"eval_metric": ["chrf", "own.py:chrf"]}, "have one name"),
        ({"max_new_tokens": 5}, "Add --eval_metric"),
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        EvaluationSettings(**flags)


def test_no_column_is_lost_to_one_of_ours():
    row = {"id": 1, "answer": "theirs", "row_answer": "too"}
    assert with_own_columns(row, {"answer": "ours"}) == {
        "id": 1,
        "row_row_answer": "theirs",
        "row_answer": "too",
        "answer": "ours",
    }


@pytest.mark.parametrize("rows", [15, 200])
@pytest.mark.parametrize("is_binary", [True, False])
def test_the_interval_covers_the_true_change_95_times_in_100(rows, is_binary):
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(1000):
        ease = rng.random(rows)  # Of each row, before and after: this is what pairing takes out.
        before, after = ease, ease + rng.normal(0.1, 0.05, rows)
        if is_binary:
            before, after = (np.clip(ease + rng.normal(0, 0.1, rows), 0, 1) < it for it in (0.4, 0.5))
        low, high = Comparison.of(
            "score", before.astype(float).tolist(), after.astype(float).tolist()
        ).interval
        covered.append(low <= 0.1 <= high)
    # For few rows that are right or wrong, the interval errs on the wide side.
    assert 0.93 <= np.mean(covered) <= (1 if is_binary and rows < 50 else 0.97)


def test_the_verdict_says_when_the_rows_are_too_few():
    assert Comparison.of("score", [0] * 4, [1] * 4).interval is None
    assert "too small to tell" in str(Comparison.of("score", [0] * 12, [1] + [0] * 11))
    assert str(Comparison.of("score", [0] * 12, [1] * 12)).endswith("It rose.")
    assert str(Comparison.of("score", [1] * 12, [0] * 12)).endswith("It fell.")
