"""The scores as a reader gets them: before and after, the rows that changed, and which answers were confused."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from qlora_dist.config.evaluation import EvaluationSettings
from qlora_dist.runtime.logs import printable
from qlora_dist.scoring.comparison import Comparison
from qlora_dist.scoring.exam import Exam, Marks
from qlora_dist.scoring.reasoning import final_text

_ROWS_SHOWN = 10
_MOST_CLASSES = 15
_CHARACTERS_SHOWN = 1500


@dataclass(frozen=True)
class ChangedRow:
    place: str
    prompt: str
    expected: str
    before: str
    after: str
    scores: tuple[float, float]
    thumbnails: Sequence[str] = ()


@dataclass(frozen=True)
class Confusion:
    classes: list[str]
    counts: list[list[int]]
    """For each expected class, how often each class was answered, and last how often anything else was."""

    @classmethod
    def of(cls, expected: Sequence[str], answers: Sequence[str]) -> "Confusion | None":
        """None unless the expected answers are a few classes."""
        expected, answers = ([final_text(text) for text in texts] for texts in (expected, answers))
        classes = sorted(set(expected))
        if not 2 <= len(classes) <= min(_MOST_CLASSES, len(expected) // 2):
            return None
        pairs = Counter(zip(expected, (it if it in classes else None for it in answers), strict=True))
        counts = [[pairs[wanted, given] for given in (*classes, None)] for wanted in classes]
        return cls([_shortened(name, 80) for name in classes], counts)


@dataclass(frozen=True, kw_only=True)
class Scores:
    means: dict[str, float]
    """After training."""
    comparisons: list[Comparison]
    notes: list[str]
    ranked_by: str
    better: list[ChangedRow]
    worse: list[ChangedRow]
    changed: tuple[int, int]
    """How many rows got better, and worse. Only those that changed most are listed."""
    confusions: dict[str, Confusion]

    @classmethod
    def of(
        cls,
        exam: Exam,
        before: Marks | None,
        after: Marks,
        notes: list[str],
        settings: EvaluationSettings,
        decode: Callable[[list[int]], str],
        thumbnails: Callable[[list[int]], list[str]] = lambda _: [],
    ) -> "Scores":
        name = (
            settings.deciding_figure if settings.deciding_figure in after.scores else next(iter(after.scores))
        )
        sign = -1 if name == settings.deciding_figure and not settings.wants_greater else 1
        scores = list(zip(before.scores[name], after.scores[name], strict=True)) if before else []
        gains = [sign * (late - early) for early, late in scores]

        def row(number: int) -> ChangedRow:
            assert before
            question = exam.questions[number]
            texts = (
                decode(question.prompt),
                question.expected,
                before.answers[number],
                after.answers[number],
            )
            prompt, expected, early, late = (_shortened(text, _CHARACTERS_SHOWN) for text in texts)
            return ChangedRow(
                printable(question.place),
                prompt,
                expected,
                early,
                late,
                scores[number],
                thumbnails(question.prompt),
            )

        changed = sorted(
            (number for number, gain in enumerate(gains) if gain), key=lambda it: -abs(gains[it])
        )
        better = [number for number in changed if gains[number] > 0]
        worse = [number for number in changed if gains[number] < 0]
        expected = [question.expected for question in exam.questions]
        tables = {
            when: it and Confusion.of(expected, it.answers)
            for when, it in (("Before", before), ("After", after))
        }
        return cls(
            means=after.means,
            comparisons=compare(before, after),
            notes=notes,
            ranked_by=name,
            better=list(map(row, better[:_ROWS_SHOWN])),
            worse=list(map(row, worse[:_ROWS_SHOWN])),
            changed=(len(better), len(worse)),
            confusions={when: table for when, table in tables.items() if table},
        )

    def lines(self) -> list[str]:
        """For the console."""
        alone = [f"{name}: {mean:.3f} after training." for name, mean in self.means.items()]
        return [" ".join(self.notes), *(list(map(str, self.comparisons)) or alone)]


def compare(before: Marks | None, after: Marks | None) -> list[Comparison]:
    if not (before and after):
        return []
    return [Comparison.of(name, before.scores[name], rows) for name, rows in after.scores.items()]


def _shortened(text: str, most: int) -> str:
    return printable(text if len(text) <= most else f"{text[: most // 3]} [...] {text[-2 * most // 3 :]}")
