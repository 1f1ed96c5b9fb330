"""The scores of a classification against scikit-learn's, and their intervals against repeated sampling."""

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.calibration import calibration_curve
from sklearn.dummy import DummyClassifier
from sklearn.metrics import accuracy_score, confusion_matrix, f1_score, precision_recall_fscore_support

from qlora_dist.distributed.ranks import Ranks
from qlora_dist.eval.classification import ClassificationReport, macro_f1_by_row, score_interval
from qlora_dist.eval.eval_set import EvalSet, PairedScoreComparison
from qlora_dist.eval.metrics import EvalPrompt, Metric

LABELS = np.array(list("abcdefgh"))


def sample(rng, rows, *skills):
    """Rows of uneven labels, and for each skill the answers of a classifier that is right so often."""
    expected = rng.choice(LABELS, rows, p=np.arange(3, 11) / 52)
    ease = rng.random(rows)
    answers = (
        np.where(np.clip(ease + rng.normal(0, 0.1, rows), 0, 1) < it, expected, rng.choice(LABELS, rows))
        for it in skills
    )
    return [it.tolist() for it in (expected, *answers)]


@pytest.mark.parametrize("rows", [9, 300])
def test_the_report_has_scikit_learns_figures(rows):
    rng = np.random.default_rng(rows)
    expected, answers = sample(rng, rows, 0.5)
    confidences = rng.random(rows).round(1)
    report = ClassificationReport.of(expected, answers, confidences.tolist(), None)

    assert np.mean(macro_f1_by_row(expected, answers)) == pytest.approx(
        f1_score(expected, answers, average="macro")
    )
    names = [it.label for it in report.labels]
    assert set(names) == {*expected, *answers}
    theirs = precision_recall_fscore_support(expected, answers, labels=names, zero_division=0)
    assert (
        pytest.approx(np.array(theirs))
        == np.array([[it.precision, it.recall, it.f1, it.rows] for it in report.labels]).T
    )

    errors = confusion_matrix(expected, answers, labels=names) * (1 - np.eye(len(names)))
    assert [it.rows for it in report.confused] == [it for it in np.sort(errors.ravel())[:-11:-1] if it]
    assert all(it.rows == errors[names.index(it.expected), names.index(it.answer)] for it in report.confused)

    is_right = np.array(expected) == answers
    accuracies, means = calibration_curve(is_right, confidences, n_bins=10)
    assert [it.accuracy for it in report.calibration] == pytest.approx(accuracies)
    assert [it.confidence for it in report.calibration] == pytest.approx(means)
    weights = [it.rows for it in report.calibration]
    assert report.calibration_error == pytest.approx(np.average(abs(accuracies - means), weights=weights))
    assert report.kept[0].rows == rows > report.kept[-1].rows
    for band in report.kept:
        kept = confidences >= band.lowest
        assert (band.rows, band.accuracy) == (kept.sum(), is_right[kept].mean())


def test_the_floor_is_that_of_the_training_datas_commonest_label():
    trained, expected = list("bbba"), list("aaabc")
    always = DummyClassifier().fit(trained, trained).predict(expected)
    floor = ClassificationReport.of(expected, expected, [], "b").floor
    assert floor.accuracy == accuracy_score(expected, always)
    assert floor.macro_f1 == pytest.approx(f1_score(expected, always, average="macro"))


@pytest.mark.parametrize("right", [0, 3, 20])
def test_the_interval_of_an_accuracy_is_wilsons(right):
    theirs = binomtest(right, 20).proportion_ci(method="wilson")
    assert score_interval([1.0] * right + [0.0] * (20 - right)) == pytest.approx(tuple(theirs))


def test_the_intervals_of_macro_f1_cover_the_truth_95_times_in_100():
    rng = np.random.default_rng(0)
    expected, *answers = sample(rng, 100_000, 0.6, 0.7)
    before, after = (np.mean(macro_f1_by_row(expected, it)) for it in answers)
    covered = []
    for _ in range(600):
        expected, *answers = sample(rng, 200, 0.6, 0.7)
        early, late = (macro_f1_by_row(expected, it) for it in answers)
        alone, change = (
            score_interval(late),
            PairedScoreComparison.from_scores("macro_f1", early, late).interval,
        )
        covered.append((alone[0] <= after <= alone[1], change[0] <= after - before <= change[1]))
    assert all(0.93 <= it <= 0.97 for it in np.mean(covered, axis=0))


def test_with_one_row_for_each_label_macro_f1_is_no_surer_than_accuracy():
    expected = list(map(str, range(80)))
    answers = [it if number % 2 else str((number + 2) % 80) for number, it in enumerate(expected)]
    assert score_interval(macro_f1_by_row(expected, answers)) == pytest.approx(
        score_interval([0, 1] * 40), abs=0.005
    )


def test_a_generated_answer_that_is_no_label_is_wrong_and_is_pointed_out():
    questions = [EvalPrompt("row", {}, [1], it, 2) for it in "aabb"]
    eval_set = EvalSet(questions, [Metric("accuracy"), Metric("macro_f1")], 8, labels=list("abc"))
    marks = eval_set.score_completions(["<think>b</think> a", "I think a", "c", "b"], [], Ranks.alone())
    macro = f1_score(list("aabb"), list("a?cb"), labels=list("abc"), average="macro")
    assert marks.means == pytest.approx({"accuracy": 0.5, "macro_f1": macro})
    assert eval_set.non_labels(marks).startswith(
        "1 of 4 answers are none of the 3 labels, such as 'I think a'"
    )
    assert b"macro_f1" not in eval_set.predictions_jsonl({"": marks})
