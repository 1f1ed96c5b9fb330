"""The built-in scores, users' functions and the intervals."""

import threading

import numpy as np
import pytest
from sacrebleu import sentence_chrf

from qlora_dist import InputError
from qlora_dist.config.settings import EvaluationSettings
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.eval.eval_set import EvalSet, PairedScoreComparison, merge_output_columns
from qlora_dist.eval.metrics import EvalPrompt, Metric, load_metrics, validate_metrics
from qlora_dist.eval.user_code import FunctionLoader


def question(expected, **row):
    return EvalPrompt("rows.jsonl, line 3", row, [1], expected, 1)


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
        ("final_number", r"\boxed{\frac{1}{3}}", r"\boxed{\frac{2}{3}}", 0),
        ("final_number", r"So \boxed{\dfrac{4}{6}}, in 2 steps.", r"\boxed{\frac{2}{3}}", 1),
        ("final_number", "1/2", "2", 0),
        ("final_number", "0.5", "1/2", 1),
        ("final_number", "0.333", "1/3", 0),
        ("final_number", r"It is $-\frac12$.", "#### -0.5", 1),
        ("final_number", "2 1/2 cups", "2.5", 1),
        ("final_number", "2½", "5/2", 1),
        ("final_number", r"$2\sqrt{3}$", r"\boxed{\sqrt{12}}", 1),
        ("final_number", r"$1+\sqrt{2}$", r"$3 + \sqrt{2}$", 0),
        ("final_number", "√2", "2", 0),
        ("final_number", r"\boxed{2\pi}", "2", 0),
        ("final_number", "5 + 4.", "9", 0),
        ("final_number", "4 * 7", "28", 0),
        ("final_number", "4 * 7 = 28", "28", 1),
        ("final_number", r"\boxed{7-4}", "3", 0),
        ("final_number", r"\boxed{7 - 4}", "3", 0),
        ("final_number", "10 / 2", "5", 0),
        ("final_number", r"\boxed{\sqrt{16}}", "4", 0),
        ("final_number", "1/2 + 1/4", "3/4", 0),
        ("final_number", "1024", "2^{10}", 1),
        ("final_number", r"3 \times 10^{8}", "300000000", 1),
        ("final_number", "1 1/2", "1.5", 1),
        ("final_number", "10^3", "3", 0),
        ("final_number", r"1.5 \times 10^{-3}", "1.5e-3", 1),
        ("final_number", "It is 25 m^2", "25", 1),
        ("final_number", r"\boxed{x = 1{,}200 \text{ dollars}}", "1200", 1),
        ("final_number", r"\boxed{90^\circ}", "90", 1),
        ("final_number", "50%", "0.5", 1),
        ("final_number", "50%", "#### 50", 1),
        ("final_number", "at 3:30", "4:30", 0),
        ("final_number", r"\boxed{x^2+1}", r"\boxed{x+1}", 0),
        ("final_number", r"\boxed{(1, 2)}", r"\boxed{(3,2)}", 0),
        ("final_number", r"\boxed{(1, 2)}", r"\boxed{(1,2)}", 1),
        ("final_number", "#### Step 1\nSo \\boxed{4}", "4", 1),
        ("final_number", "12345678901234567891", "12345678901234567892", 0),
        ("final_number", "1/0", "0", 0),
        ("final_number", "<think>perhaps 7 or", "7", 0),
        ("final_number", "perhaps 7 or", "The prompt opened this.</think>7", 0),
        ("final_number", "It is 3.</think>7", "The prompt opened this.</think>7", 1),
        ("final_number", "<|channel|>analysis<|message|>perhaps 7", "<|channel|>final<|message|>7", 0),
        ("exact_match", "<|channel>thought\nhm<channel|>billing", "billing", 1),
        ("exact_match", "billing", "Opened by the prompt.</think>billing", 0),
        ("exact_match", "It writes <think>", "It writes <think>", 1),
        ("chrf", "[THINK]a cat sits", "a cat sits", 0),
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


def test_an_answer_that_was_cut_off_has_a_final_number_only_if_it_marked_one():
    eval_set = EvalSet([question("7")] * 3, [Metric("final_number")], 8)
    marks = eval_set.score_completions(["perhaps 7 or", "#### 7\nNext,", "It is 7"], [0, 1], Ranks.alone())
    assert (marks.scores, marks.cut_off) == ({"final_number": [0, 1, 1]}, 2)


def test_a_function_gets_no_unfinished_reasoning():
    metric = Metric("mine", lambda answer, row: "7" in answer)
    assert [metric.score(it, question("7")) for it in ("<think>7 or", "<think>8</think>7")] == [0, 1]


def test_a_run_of_an_earlier_release_keeps_its_scale():
    for answer, expected in [("1/2", "2"), ("<think>perhaps 7 or", "7")]:
        assert Metric("final_number", rules=2).score(answer, question(expected), is_cut_off=True) == 1


def test_no_answer_runs_as_code_or_without_end_also_in_a_thread(tmp_path):
    answers = [
        r"\boxed{9^{9^{9^{9}}}}",
        r"\boxed{-\sqrt{99^{99^{99}}}}",
        r"\boxed{99999999!}",
        "9**9**9**9",
        "1e999999999",
        "7" * 50_000,
        r"\boxed{" + "(" * 55 + "2" + ")" * 55 + "}",
        r"\frac{" * 5000,
        rf"\boxed{{open('{tmp_path}/ran', 'w')}}",
    ]
    scores = []
    thread = threading.Thread(
        target=lambda: scores.extend(Metric("final_number").score(it, question("1/3")) for it in answers),
        daemon=True,
    )
    thread.start()
    thread.join(120)
    assert scores == [0] * len(answers) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "def mine(answer, row): return row['gold']",
            r"line 3 and the completion 'x'.*KeyError: 'gold' \(own.py, line 1",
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
        validate_metrics(
            load_metrics({"mine": f"{tmp_path}/own.py:mine"}, FunctionLoader({})), [question("x")]
        )


def test_a_score_that_no_answer_could_reach_is_refused():
    with pytest.raises(InputError, match="2 of 2 rows: their own answers hold no number"):
        validate_metrics([Metric("final_number")], [question("yes"), question("no")])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"eval_metric": "f1"}, "accuracy, macro_f1, or a function"),
        ({"has_choices": True, "max_new_tokens": 5}, "give --choices none"),
        ({"eval_metric": ["chrf", "own.py:chrf"]}, "have one name"),
        ({"max_new_tokens": 5}, "Add --eval_metric"),
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        EvaluationSettings(**flags)


def test_no_column_is_lost_to_one_of_ours():
    row = {"id": 1, "answer": "theirs", "row_answer": "too"}
    assert merge_output_columns(row, {"answer": "ours"}) == {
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
        low, high = PairedScoreComparison.from_scores(
            "score", before.astype(float).tolist(), after.astype(float).tolist()
        ).interval
        covered.append(low <= 0.1 <= high)
    # For few rows that are right or wrong, the interval errs on the wide side.
    assert 0.93 <= np.mean(covered) <= (1 if is_binary and rows < 50 else 0.97)


@pytest.mark.parametrize(
    ("rose", "fell", "words"),
    [
        (9, 0, "It rose in 9 of 9"),
        (6, 0, "It rose in 6 of 9"),
        (1, 8, "It fell in 8 of 9"),
        (5, 0, "too small"),
        (7, 1, "too small"),
        (0, 0, "too small"),
    ],
)
def test_rows_too_few_for_an_interval_get_a_sign_test(rose, fell, words):
    after = [1] * rose + [0] * fell + [0.5] * (9 - rose - fell)
    assert words in PairedScoreComparison.from_scores("score", [0.5] * 9, after).significance


def test_the_summary_says_when_the_rows_are_too_few():
    assert PairedScoreComparison.from_scores("score", [0] * 4, [1] * 4).interval is None
    assert "too small to tell" in str(PairedScoreComparison.from_scores("score", [0] * 12, [1] + [0] * 11))
    assert str(PairedScoreComparison.from_scores("score", [0] * 12, [1] * 12)).endswith("It rose.")
    assert str(PairedScoreComparison.from_scores("score", [1] * 12, [0] * 12)).endswith("It fell.")
