"""Ollama's Modelfile. Its templates are Go's, so one is put together from what the Jinja template writes."""

import functools
import itertools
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

_OwnRenderer = Callable[[str, bool], tuple[str, str]]
"""From the system prompt and whether to think, to what Ollama writes before and after a first user message."""


def _gemma4(system: str, thinks: bool, *, is_large: bool) -> tuple[str, str]:
    opening = "<|think|>\n" * thinks + system.strip()
    before = f"<|turn>system\n{opening}<turn|>\n" if opening else ""
    no_thought = "<|channel>thought\n<channel|>" if is_large and not thinks else ""
    return f"<bos>{before}<|turn>user\n", f"<turn|>\n<|turn>model\n{no_thought}"


def _laguna(system: str, thinks: bool) -> tuple[str, str]:
    system = system.rstrip() or (
        "You are a helpful, conversationally-fluent assistant made by Poolside."
        " You are here to be helpful to users through natural language conversations."
    )
    thought = "<think>" if thinks else "</think>"
    return f"\u3008|EOS|\u3009<system>\n\n{system}\n</system>\n<user>\n", f"\n</user>\n<assistant>\n{thought}"


def _nemotron(system: str, thinks: bool) -> tuple[str, str]:
    thought = "<think>\n" if thinks else "<think></think>"
    return (
        f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n",
        f"<|im_end|>\n<|im_start|>assistant\n{thought}",
    )


# `ollama create` gives these architectures a renderer in Go, and a Modelfile can only name another one.
_OWN_RENDERERS: dict[str, dict[str, _OwnRenderer]] = {
    "gemma4": {
        "gemma4-small": functools.partial(_gemma4, is_large=False),
        "gemma4-large": functools.partial(_gemma4, is_large=True),
    },
    "laguna": {"laguna": _laguna},
    "nemotron_h": {"nemotron-3-nano": _nemotron},
}
_ANY_BOS = re.compile(r"^(<bos>|\u3008\|EOS\|\u3009)")


def modelfile(
    model_type: str,
    render: Render,
    system_prompt: str | None,
    stops: Sequence[str],
    max_length: int,
) -> bytes | None:
    """All lines after `FROM`. None, with a warning, if none can make Ollama prompt the model as it was trained."""
    # The format has no escapes. The template falls back on the run's system prompt in any case.
    if system_prompt and ('"""' in system_prompt or system_prompt.endswith('"')):
        system_prompt = None
    renderers = next((it for start, it in _OWN_RENDERERS.items() if model_type.startswith(start)), None)
    if renderers is None:
        prompting = f'TEMPLATE """{_go_template(render)}"""'
    elif name := _choose_renderer(renderers, render, system_prompt):
        prompting = f"RENDERER {name}"
    else:
        logger.warning(
            f"There will be no {MODELFILE}. For a {model_type} model Ollama ignores every template and writes the"
            " stock prompt, which is not the one that this model was trained on.\nFix: Serve the file with"
            " llama-server, or train in the stock chat template."
        )
        return None
    lines = [prompting]
    lines += [f'SYSTEM """{system_prompt}"""'] if system_prompt else []
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if not {'"', "\n"} & set(stop)]
    # Ollama's defaults would punish repeated tokens, and drop the start of a long prompt.
    lines.append("PARAMETER repeat_penalty 1")
    lines += [f"PARAMETER num_ctx {max_length}"] if max_length > _OLLAMAS_CONTEXT else []
    return "".join(f"{line}\n" for line in lines).encode()


def _choose_renderer(
    renderers: dict[str, _OwnRenderer], render: Render, system_prompt: str | None
) -> str | None:
    """The one that writes a first turn as the run did. Ollama thinks unless a request says otherwise."""
    for thinks, (name, own) in itertools.product((True, False), renderers.items()):
        before, after = own(system_prompt or "", thinks)
        # The run's text has its BOS only if the tokenizer adds none.
        if _around(render, "user") in ([before, after], [_ANY_BOS.sub("", before), after]):
            if not thinks:
                logger.warning(
                    'The model was trained without thinking, which Ollama turns on. Send "think": false, or use'
                    " `ollama run --think=false`."
                )
            return name
    return None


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
