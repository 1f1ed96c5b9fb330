"""`qlora-dist inspect`: the examples as the model will see them."""

import json
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qlora_dist.config.fields import flag, require_at_least
from qlora_dist.config.parsing.parser import parse_settings
from qlora_dist.errors import ExitCode
from qlora_dist.runtime.logs import printable

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from qlora_dist.data.cache.store import Example
    from qlora_dist.data.prepare import PreparedData
    from qlora_dist.model.source import ModelSource


@dataclass(frozen=True, kw_only=True)
class InspectFlags:
    """Inspect"""

    json: bool = flag(False, "Print one JSON object: the examples' ids and labels, and the summary.")
    limit: int = flag(3, "How many examples or pairs to show.")
    check: bool = flag(
        False, "Also refuse what training would, as far as that needs no device and no weights."
    )

    def __post_init__(self) -> None:
        require_at_least(self, 0, "limit")


def main(argv: list[str]) -> int:
    description = "Show the examples as the model will see them, and what is supervised. Loads no weights."
    parsed = parse_settings(argv, command="inspect", description=description, extra=InspectFlags)

    from qlora_dist.data.summary import warnings
    from qlora_dist.training.start.rehearsal import check_ahead, tokenise_ahead

    model, data = tokenise_ahead(parsed.settings, may_resume=parsed.extra.check)
    if parsed.extra.check:
        check_ahead(parsed.settings, model, data)
    count = min(parsed.extra.limit * (1 + data.train.has_pairs), len(data.train))
    examples = [data.train[index] for index in range(count)]
    if parsed.extra.json:
        listed = [_as_json(example, data, model) for example in examples]
        if "preferences" in data.summary:
            listed = [
                it | {"is_good": not is_bad} for it, is_bad in zip(listed, data.train.is_bad, strict=False)
            ]
        summary = {**data.summary, "warnings": list(warnings(data.summary))}
        print(json.dumps({"examples": listed, "summary": summary}))
    else:
        _show(data, examples, model.tokenizer)
        if parsed.extra.check:
            print(
                "The flags and the data pass the check. Memory and output_dir are checked when the run starts."
            )
    return ExitCode.FINISHED


def _as_json(example: "Example", data: "PreparedData", model: "ModelSource") -> dict[str, object]:
    ids = [token if token >= 0 else model.config.image_token_id for token in example.input_ids.tolist()]
    pictures = {"images": paths} if (paths := _picture_paths(example, data)) else {}
    return {"input_ids": ids, "labels": example.labels.tolist(), **pictures}


def _picture_paths(example: "Example", data: "PreparedData") -> list[str]:
    return [str(path) for path in data.gallery.paths(example.input_ids)]


def _show(data: "PreparedData", examples: list["Example"], tokenizer: "PreTrainedTokenizerBase") -> None:
    from rich.console import Console
    from rich.text import Text

    from qlora_dist.data.describe import (
        CLOSE_MARK,
        OPEN_MARK,
        decode_spans,
        histogram_lines,
        name_example,
        summary_lines,
    )

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    # rich would exit with 1, the code of a crash.
    vars(console)["on_broken_pipe"] = lambda: sys.exit(ExitCode.CLOSED_PIPE)
    for index, example in enumerate(examples):
        counts = f"{len(example.input_ids):,} tokens, {data.train.supervised[index]:,} supervised"
        counts += (
            ", of the same conversation" if data.train.continues[index] and not data.train.has_pairs else ""
        )
        console.print(
            f"{name_example(data, index)}: {counts}, between {OPEN_MARK} and {CLOSE_MARK}", style="bold"
        )
        for path in _picture_paths(example, data):
            console.print(f"Picture: {printable(path)}")
        shown = Text()
        for text, supervised in decode_spans(example, tokenizer):
            shown.append(
                f"{OPEN_MARK}{text}{CLOSE_MARK}" if supervised else text, "green" if supervised else "dim"
            )
        console.print(shown, end="\n" if shown.plain.endswith("\n") else "\n\n")
    console.print("Lengths in tokens", style="bold")
    console.print("\n".join([*histogram_lines(data.summary["histogram"]), "", *summary_lines(data.summary)]))
