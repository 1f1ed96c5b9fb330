"""Examples with no chat template: plain text, and a prompt joined to its answer by a format string."""

from collections import Counter
from dataclasses import dataclass

from qlora_dist.config.data import split_format
from qlora_dist.data.render.vocabulary import MarkedText, Vocabulary, any_of
from qlora_dist.data.rows.shapes import Shape
from qlora_dist.data.rows.values import BadRow, as_text, column_key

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
    system_prompt: str | None
    response_marker: str | None
    instruction_marker: str | None

    def mark_text(self, text: str, *, answers_only: bool, notes: Counter[str]) -> MarkedText:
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
        self, values: dict[str, object], shape: Shape, style: str, *, answers_only: bool
    ) -> MarkedText:
        prompt, closing = self.around_answer(values, shape, style)
        answer = as_text(values[shape.answer or ""], f"The column {shape.answer!r}")
        if not self._without_ending(answer).strip():
            return MarkedText("", [], [])
        if style != "raw":
            answer = self.vocabulary.disguise(self._without_ending(answer))
        elif self.vocabulary.adds_bos:
            answer = answer.removeprefix(self.vocabulary.bos)
        text = prompt + self._closed(answer + closing)
        return MarkedText(text, [(len(prompt) if answers_only else 0, len(text))], [len(prompt)])

    def around_answer(self, values: dict[str, object], shape: Shape, style: str) -> tuple[str, str]:
        """The text before the answer, and what a format string puts after it."""
        if values.get("tools") or values.get("functions"):
            raise BadRow(
                "The row has tools, which only a chat template can show.", "Use --prompt_template chat."
            )
        if self.system_prompt is not None:
            values = {**values, "system": self.system_prompt}

        def cell(column: str) -> str:
            text = as_text(values.get(column), f"The column {column!r}")
            return text if style == "raw" else self.vocabulary.disguise(text)

        lead = f"{cell('system')}\n\n" if cell("system") else ""
        extra = cell("input") if shape.kind == "Alpaca" and cell("input").strip() else ""
        request = cell(shape.main) + (extra and f"\n\n{extra}")
        if style == "raw":
            return self.opened(lead + request), ""
        if style in ("alpaca", "alpaca_no_preamble"):
            preamble = _ALPACA.format(extra and _ALPACA_INPUT) + "\n\n" if style == "alpaca" else ""
            section = extra and f"### Input:\n{extra}\n\n"
            return self.opened(
                f"{lead}{preamble}### Instruction:\n{cell(shape.main)}\n\n{section}### Response:\n"
            ), ""

        parts = [(literal, field and column_key(field)) for literal, field in split_format(style)]
        prompt = "" if any(field == "system" for _, field in parts) else lead
        for index, (literal, field) in enumerate(parts):
            prompt += literal
            if field and (field == shape.answer or (field == "completion" and field not in values)):
                if any(later for _, later in parts[index + 1 :]):
                    raise BadRow(
                        f"--prompt_template has a field after the answer, {field!r}.", "Put the answer last."
                    )
                return self.opened(prompt), "".join(literal for literal, _ in parts[index + 1 :])
            if field in values or field in shape.columns:
                prompt += cell(field or "")
            elif field == "prompt":
                prompt += request
            elif field:
                raise BadRow(
                    f"--prompt_template names the column {field!r}, but the row has only {list(values)}.",
                    "Correct the name. Write {{ and }} for braces that are text.",
                )
        return self.opened(prompt), ""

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
