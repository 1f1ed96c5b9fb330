"""The run's way of prompting as one chat template, since a server knows nothing of the run's flags."""

import json
from dataclasses import dataclass

from qlora_dist.data.render.chat.template import probe_text
from qlora_dist.data.render.prompt_format import Formatter
from qlora_dist.data.rows.values import BadRow
from qlora_dist.errors import InputError


@dataclass(frozen=True)
class ServedTemplate:
    jinja: str
    is_chat: bool
    """Otherwise it frames only the last message."""
    takes_whole_prompts: bool = False
    """The run's format has several fields, so a client must fill it in and send the text."""


def served_template(formatter: Formatter) -> ServedTemplate:
    run = formatter.format
    styles = [entry["style"] for entry in run.trained]
    if run.chat_template and styles[:1] in ([], ["chat"]):
        return ServedTemplate(_with_run_settings(formatter), is_chat=True)
    try:
        before, after = formatter.prompt_text(probe_text("user")).text.split(probe_text("user"))
    except (BadRow, ValueError):
        return ServedTemplate("{{ messages[-1]['content'] }}", is_chat=False, takes_whole_prompts=True)
    return ServedTemplate(
        f"{{{{ {_literal(before)} + messages[-1]['content'] + {_literal(after)} }}}}", is_chat=False
    )


def _with_run_settings(formatter: Formatter) -> str:
    run = formatter.format
    template = run.chat_template.get("default") if isinstance(run.chat_template, dict) else run.chat_template
    if not template:
        raise InputError(
            "The model has several chat templates, and no default one.", "Train with --chat_template."
        )
    # The file's end token becomes the one that ends a turn, which may not be what the template means by it.
    variables = run.chat_template_kwargs | (
        {"eos_token": formatter.vocabulary.eos} if "eos_token" in template else {}
    )
    lines = [
        f"{{% set {name} = {_literal(value)} %}}" for name, value in variables.items() if name.isidentifier()
    ]
    if run.system_prompt is not None:
        system = formatter.chat.for_row().template.spell([{"role": "system", "content": run.system_prompt}])
        prepend = f"{{% set messages = {_literal(system)} + messages %}}"
        lines.append(f"{{% if messages[0]['role'] != 'system' %}}{prepend}{{% endif %}}")
    # A block tag would swallow a line break that the template starts with.
    return "".join([*lines, "{{ '' }}" * bool(lines), template])


def _literal(value: object) -> str:
    """In Jinja. Whatever a text holds, it stays a text."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
