"""Shows prepared examples as text, for the log and for `inspect`."""

from itertools import groupby
from typing import TYPE_CHECKING

from qlora_dist.data.cache import IGNORE_LABEL, Example
from qlora_dist.data.images import decode_with_images
from qlora_dist.data.prepare import PreparedData
from qlora_dist.data.summary import format_data_summary
from qlora_dist.runtime.logs import escape_control_chars

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

OPEN_MARK, CLOSE_MARK = "⟦", "⟧"
_LOGGED_SPANS = 12
_LOGGED_SPAN_CHARACTERS = 600


def describe_dataset(data: PreparedData, tokenizer: "PreTrainedTokenizerBase") -> str:
    """Returns the summary and the first example, shortened for the log."""
    lines = format_data_summary(data.summary)
    if "reward_columns" in data.summary:
        [(text, _)] = decode_supervised_spans(data.train[0], tokenizer)
        answer = next(data.train.prompt_records([0])).expected
        lines += ["The first prompt:", elide_middle(text).rstrip("\n")]
        return "\n".join([*lines, f"Its answer: {elide_middle(answer)}"] if answer else lines)
    for index in range(1 + data.train.has_pairs):
        spans = decode_supervised_spans(data.train[index], tokenizer)
        shown = "".join(
            f"{OPEN_MARK}{elide_middle(text)}{CLOSE_MARK}" if supervised else elide_middle(text)
            for text, supervised in spans[:_LOGGED_SPANS]
        )
        name = example_title(data, index) if "preferences" in data.summary else "The first example"
        lines.append(f"{name}, with what is supervised between {OPEN_MARK} and {CLOSE_MARK}:")
        lines.append(shown.rstrip("\n") + (" [...]" if len(spans) > _LOGGED_SPANS else ""))
    return "\n".join(lines)


def example_title(data: PreparedData, index: int) -> str:
    """Names a training example for the log, with its pair or its label."""
    is_bad = data.train.is_bad[index]
    if data.train.has_pairs:
        return f"Pair {index // 2 + 1}, {'rejected' if is_bad else 'chosen'}"
    label = f", labelled {'bad' if is_bad else 'good'}" if "preferences" in data.summary else ""
    return f"Example {index + 1}{label}"


def decode_supervised_spans(example: Example, tokenizer: "PreTrainedTokenizerBase") -> list[tuple[str, bool]]:
    """Decodes an example into spans of text, each with whether it is supervised."""
    ids = example.input_ids.tolist()
    spans, end = [], 0
    for supervised, group in groupby((example.labels != IGNORE_LABEL).tolist()):
        start, end = end, end + len(list(group))
        # Decoded alone, a span would lose its leading space with SentencePiece.
        context, text = (
            decode_with_images(tokenizer, ids[max(start - 1, 0) : stop], clean_up_tokenization_spaces=False)
            for stop in (start, end)
        )
        spans.append((escape_control_chars(text[len(context) :]), supervised))
    return spans


def elide_middle(text: str) -> str:
    half = _LOGGED_SPAN_CHARACTERS // 2
    return text if len(text) <= _LOGGED_SPAN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
