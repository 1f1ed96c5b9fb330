"""What rendering conversations counts, and the warnings that the counts call for."""

from collections.abc import Iterator, Mapping

MISSING = "not_rendered:"  # followed by the name of what the text lacks
UNREAD = "unread_variable:"  # followed by its name

_EXACT = "To learn each answer in the context that inference gives it, add --exact_context true."
_WARNINGS = {
    "reasoning_dropped": "Answers whose reasoning the chat template leaves out, so it is not learned: {:,}. "
    + _EXACT,
    "other_context": "Conversations in which the chat template rewrites what comes before an earlier answer: "
    "{:,}. " + _EXACT,
    "reasoning_while_off": "Answers with reasoning although the template's prompt turns thinking off: {:,}. "
    "They teach the model to reason all the same. To train its thinking mode instead, turn that on with "
    "--chat_template_kwargs, such as '{{enable_thinking: true}}', or in a column of that name.",
    "reasoning_inlined": "Answers whose reasoning is put between <think> and </think>, "
    "because the chat template has no place for it: {:,}.",
}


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
