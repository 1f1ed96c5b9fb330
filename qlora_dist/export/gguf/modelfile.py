"""Ollama's Modelfile. Its templates are Go's, so one is put together from what the Jinja template writes."""

import json
import logging
import re
from collections.abc import Callable, Sequence

from qlora_dist.data.render.chat.template import probe_text
from qlora_dist.data.rows.values import BadRow

logger = logging.getLogger(__name__)

MODELFILE = "Modelfile"
_OLLAMAS_CONTEXT = 4096
_ANY_PROBE = re.compile(probe_text("[a-z]+"))

Render = Callable[[list[dict[str, str]]], str]
"""From messages to the prompt, without a BOS that the server adds by itself."""


def modelfile(
    gguf_name: str, render: Render, system_prompt: str | None, stops: Sequence[str], max_length: int
) -> bytes:
    lines = [f"FROM ./{gguf_name}", f'TEMPLATE """{_go_template(render)}"""']
    # The format has no escapes. The template falls back on the run's system prompt in any case.
    if system_prompt and '"""' not in system_prompt and not system_prompt.endswith('"'):
        lines.append(f'SYSTEM """{system_prompt}"""')
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if not {'"', "\n"} & set(stop)]
    # Ollama's defaults would punish repeated tokens, and drop the start of a long prompt.
    lines.append("PARAMETER repeat_penalty 1")
    lines += [f"PARAMETER num_ctx {max_length}"] if max_length > _OLLAMAS_CONTEXT else []
    return "".join(f"{line}\n" for line in lines).encode()


def _go_template(render: Render) -> str:
    head, ask = _around(render, "user")
    with_system = _around(render, "system", "user")
    dialogue = _around(render, "user", "assistant", "user")
    opening = _text(head)
    if len(with_system) == 3:
        own = f"{_text(with_system[0])}{{{{ .System }}}}{_text(with_system[1])}"
        opening = f"{{{{ if .System }}}}{own}{{{{ else }}}}{opening}{{{{ end }}}}"
    is_last = "eq (len (slice $.Messages $i)) 1"
    if len(dialogue) != 4:
        turns = f"{{{{ if {is_last} }}}}{{{{ .Content }}}}{_text(ask)}{{{{ end }}}}"
    else:
        _, answer_opening, between, _ = dialogue
        longer = _around(render, *2 * ("user", "assistant"), "user")
        if longer != [head, *2 * (answer_opening, between), ask]:
            logger.warning(
                "The chat template frames turns by their place, so Ollama gets only a first turn exactly."
            )
        turns = (
            f'{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}'
            f"{{{{ if {is_last} }}}}{_text(ask)}{{{{ else }}}}{_text(answer_opening)}{{{{ end }}}}"
            f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{_text(between)}{{{{ end }}}}'
        )
    return f"{opening}{{{{ range $i, $_ := .Messages }}}}{turns}{{{{ end }}}}"


def _around(render: Render, *roles: str) -> list[str]:
    """What the template writes before, between and after these messages. Nothing if it refuses them."""
    try:
        return _ANY_PROBE.split(render([{"role": role, "content": probe_text(role)} for role in roles]))
    except BadRow:
        return []


def _text(text: str) -> str:
    """As a Go string, so that braces and quotes in it stay text."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""
