"""What a chat template loses of a row: the refusals, and the warnings for what is only counted."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence

from qlora_dist.data.render.chat.completeness import MESSAGE_TEXTS
from qlora_dist.data.render.chat.template import ChatTemplate
from qlora_dist.data.rows.values import BadRow

MISSING = "not_rendered:"  # followed by the name of what the text lacks
UNREAD = "unread_variable:"  # followed by its name

_REWRITES = {
    "reasoning_dropped": "leaves out the reasoning of an earlier answer",
    "other_context": "rewrites what comes before an earlier answer",
}
_WARNINGS = {
    **{
        key: f"With --exact_context false, the chat template {what}: {{:,}} time(s)."
        for key, what in _REWRITES.items()
    },
    "reasoning_while_off": "Answers with reasoning although the template's prompt turns thinking off: {:,}.",
    "reasoning_inlined": "Answers whose reasoning is put between <think> and </think>, "
    "because the chat template has no place for it: {:,}.",
}


def refuse_losses(findings: Sequence[str], template: ChatTemplate, *, may_rewrite: bool) -> None:
    """Refuses a row whose text, by these findings, would teach something else than the row says."""
    for finding in findings:
        if (what := finding.removeprefix(MISSING)) in MESSAGE_TEXTS:
            raise BadRow(
                f"The chat template would drop or change a part of {what}.",
                "Give a template that renders all of it, with --chat_template. If that part is a switch,"
                " such as /no_think, take it out and set it with --chat_template_kwargs.",
            )
        if finding in _REWRITES and not may_rewrite:
            raise BadRow(
                f"The chat template {_REWRITES[finding]}, and this row must stay one example.",
                "Give the earlier answers weight 0, or learn them as rewritten with --exact_context false.",
            )
        if finding == "reasoning_while_off":
            switch = template.thinking_switch
            raise BadRow(
                "An answer has reasoning, but the chat template's prompt turns thinking off.",
                f"Turn it on with --chat_template_kwargs {shlex.quote(json.dumps(switch))}, or in a column of"
                " that name for the rows that reason. Or take the reasoning out."
                if switch
                else "Take out the reasoning, or what turns it off; or give another --chat_template.",
            )


def template_notes(counts: Mapping[str, int]) -> dict[str, int]:
    """Those of a source's counts that are about the chat template."""
    return {
        key: count for key, count in counts.items() if key in _WARNINGS or key.startswith((MISSING, UNREAD))
    }


def template_warnings(notes: Mapping[str, int]) -> Iterator[str]:
    """A sentence for each of the `template_notes`."""
    for key, count in sorted(notes.items()):
        if key in _WARNINGS:
            yield _WARNINGS[key].format(count)
        elif key.startswith(UNREAD):
            name = key.removeprefix(UNREAD)
            yield f"Rows whose chat_template_kwargs set {name!r}, which the chat template never reads: {count:,}."
        else:
            yield (
                f"Rows in which the chat template drops or changes {key.removeprefix(MISSING)}: {count:,}. "
                "`qlora-dist inspect` shows what the model sees."
            )
