"""Examples with no chat template: plain text, and a prompt joined to its answer by a format string."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from qlora_dist.config.data import split_format
from qlora_dist.data.render.vocabulary import MarkedText, Vocabulary, any_of
from qlora_dist.data.rows.conversation import SYSTEM_COLUMNS, answer_text, read_input, read_system
from qlora_dist.data.rows.ledger import Ledger
from qlora_dist.data.rows.prompts import around_question, cell_text, read_answer
from qlora_dist.data.rows.shapes import Shape
from qlora_dist.data.rows.tools import read_tools
from qlora_dist.data.rows.values import BadRow, column_key

# Stanford Alpaca's wording, which models tuned on it expect to the letter.
_ALPACA = (
    "Below is an instruction that describes a task{}. "
    "Write a response that appropriately completes the request."
)
_ALPACA_INPUT = ", paired with an input that provides further context"


@dataclass(frozen=True)
class TextMasker:
    vocabulary: Vocabulary
    endings: tuple[str, ...]  # the tokens that end an answer: EOS, and the chat template's own
    system_prompt: str | None  # in place of a row's own
    default_system_prompt: str
    no_input_template: str | None
    response_marker: str | None
    instruction_marker: str | None

    def mark_text(self, text: str, *, answers_only: bool, notes: Counter[str]) -> MarkedText:
        """Marks all of a plain text, or what follows each response marker in it."""
        if not self._without_ending(text).removeprefix(self.vocabulary.bos).strip():
            return MarkedText("", [], [])
        text = self._closed(self.opened(text))
        if not answers_only:
            return MarkedText(text, [(0, len(text))], [])
        assert self.response_marker is not None
        stop = any_of([*self.endings, *filter(None, [self.instruction_marker])])
        spans, cuts, position = [], [], 0
        while (found := text.find(self.response_marker, position)) >= 0:
            start = found + len(self.response_marker)
            if (ending := stop.search(text, start)) is None:
                break
            at_marker = ending[0] not in self.endings
            position = ending.start() if at_marker else ending.end()
            if self.response_marker in text[start:position]:
                raise BadRow(
                    f"{self.response_marker!r} appears again before its answer has ended, "
                    "so a prompt would be supervised.",
                    "Give the marker that starts a prompt as --instruction_template, "
                    "or end each answer with EOS.",
                )
            spans.append((start, position))
            cuts += [start, position] if at_marker else [start]
        notes["no_marker"] += not spans
        return MarkedText(text, spans, cuts)

    def mark_pair(
        self, values: Mapping[str, object], shape: Shape, style: str, *, answers_only: bool
    ) -> MarkedText:
        """Joins a row's prompt and answer in a style that is not `chat`, and marks the answer."""
        ledger = Ledger.of(values)
        placed = [column_key(field) for _, field in split_format(style) if field]
        answer = answer_text(read_answer(ledger, shape, placed), shape.answer)
        prompt, closing = self.around_answer(ledger, shape, style)
        if not self._without_ending(answer).strip():
            return MarkedText("", [], [])
        if style != "raw":
            answer = self.vocabulary.disguise(self._without_ending(answer))
        elif self.vocabulary.adds_bos:
            answer = answer.removeprefix(self.vocabulary.bos)
        text = prompt + self._closed(answer + closing)
        answers = [(len(prompt), len(text))]
        return MarkedText(text, answers if answers_only else [(0, len(text))], [len(prompt)], answers=answers)

    def around_answer(self, values: Mapping[str, object], shape: Shape, style: str) -> tuple[str, str]:
        """The text before the answer, and what a format string puts after it."""
        ledger = Ledger.of(values)
        named = style in ("raw", "alpaca", "alpaca_no_preamble")
        parts = [] if named else self._format_for(ledger, shape, style)
        fields = [field for _, field in parts if field]
        # A column that the format string places is read as nothing else.
        ledger.columns_read.update(fields)
        if read_tools(ledger):
            raise BadRow(
                "The row has tools, which only a chat template can show.", "Use --prompt_template chat."
            )

        def shown(text: str) -> str:
            return text if style == "raw" else self.vocabulary.disguise(text)

        def cell(column: str) -> str:
            return shown(cell_text(ledger, shape, column))

        def request(*, with_input: bool = True) -> str:
            text = cell(shape.main)
            extra = shown(read_input(ledger, shape)) if with_input else ""
            text += extra and f"\n\n{extra}"
            if style == "raw" and self.vocabulary.disguise(text) != text:
                return text  # It is in a template already, and has no place for more.
            before, after = around_question(ledger, shape, text, "\n\n", fields)
            return shown(before) + text + shown(after)

        system = shown(self.system_of(ledger, shape, style))
        prompt = f"{system}\n\n" if system and "system" not in fields else ""
        if style == "raw":
            return self.opened(prompt + request()), ""
        if named:
            extra = shown(read_input(ledger, shape))
            prompt += _ALPACA.format(extra and _ALPACA_INPUT) + "\n\n" if style == "alpaca" else ""
            section = extra and f"### Input:\n{extra}\n\n"
            return self.opened(
                f"{prompt}### Instruction:\n{request(with_input=False)}\n\n{section}### Response:\n"
            ), ""

        for index, (literal, field) in enumerate(parts):
            prompt += literal
            if field and (field == shape.answer or (field == "completion" and field not in ledger)):
                if any(later for _, later in parts[index + 1 :]):
                    raise BadRow(
                        f"--prompt_template has a field after the answer, {field!r}.", "Put the answer last."
                    )
                return self.opened(prompt), "".join(literal for literal, _ in parts[index + 1 :])
            if field == "system":
                prompt += system
            elif field in ledger or field in shape.columns:
                prompt += cell(field or "")
            elif field == "prompt":
                prompt += request()
            elif field:
                raise BadRow(
                    f"--prompt_template names the column {field!r}, but the row has only {list(ledger)}.",
                    "Correct the name. Write {{ and }} for braces that are text.",
                )
        return self.opened(prompt), ""

    def system_of(self, ledger: Ledger, shape: Shape, style: str) -> str:
        """A row's system prompt, or else nothing."""
        if self.system_prompt is not None:
            ledger.columns_read.update(SYSTEM_COLUMNS)
            return self.system_prompt
        if "system" in ledger and any(
            field == "system" for _, field in self._format_for(ledger, shape, style)
        ):
            return cell_text(ledger, shape, "system") or self.default_system_prompt
        return read_system(ledger, str(ledger.get(shape.main))) or self.default_system_prompt

    def _format_for(self, ledger: Ledger, shape: Shape, style: str) -> list[tuple[str, str | None]]:
        """The format string that fits a row, as pairs of literal text and a column's key."""
        if self.no_input_template:
            further = {column_key(field) for _, field in split_format(style) if field}
            further -= {"system", "prompt", "completion", shape.main, shape.answer or ""}
            if further and all(ledger.get(column) in (None, "") for column in further):
                style = self.no_input_template
        return [(text, field and column_key(field)) for text, field in split_format(style)]

    def opened(self, text: str) -> str:
        """With one BOS if the text has any or the tokenizer adds one."""
        bos = self.vocabulary.bos
        if not bos or not text.lstrip().startswith(bos):
            return self.vocabulary.with_bos(text)
        while text.lstrip().startswith(bos):
            text = text.lstrip().removeprefix(bos)
        return bos + text

    def _closed(self, text: str) -> str:
        eos = self.vocabulary.eos
        if not text.rstrip().endswith(self.endings):
            return text + eos
        text = text.rstrip()
        while text.endswith(eos) and (shorter := text.removesuffix(eos).rstrip()).endswith(eos):
            text = shorter
        return text

    def _without_ending(self, text: str) -> str:
        while (trimmed := text.rstrip()).endswith(self.endings):
            text = trimmed.removesuffix(next(filter(trimmed.endswith, self.endings)))
        return text
