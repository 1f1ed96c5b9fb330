"""The run's way of prompting as one chat template, since a server knows nothing of the run's flags."""

from dataclasses import dataclass

from qlora_dist.data.framing import format_as_template, literal, with_defaults
from qlora_dist.data.render.chat.template import probe_text
from qlora_dist.data.render.prompt_format import Formatter
from qlora_dist.data.rows.values import BadRow
from qlora_dist.errors import InputError

# llama-server sets these for every request, so a default would never hold.
_SET_BY_THE_SERVER = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class ServedTemplate:
    jinja: str
    is_chat: bool
    """Otherwise it puts the user's text in the run's format."""
    takes_whole_prompts: bool = False
    """The run's format has several fields, so a client must fill it in and send the text."""


def served_template(formatter: Formatter) -> ServedTemplate:
    run = formatter.format
    styles = [entry["style"] for entry in run.trained]
    if run.chat_template and styles[:1] in ([], ["chat"]):
        return ServedTemplate(_with_run_settings(formatter), is_chat=True)
    if styles and run.trained[0]["answer"] and (jinja := format_as_template(formatter)):
        return ServedTemplate(jinja, is_chat=False)
    try:
        before, after = formatter.prompt_text(probe_text("user")).text.split(probe_text("user"))
    except (BadRow, ValueError):
        return ServedTemplate("{{ messages[-1]['content'] }}", is_chat=False, takes_whole_prompts=True)
    return ServedTemplate(
        f"{{{{ {literal(before)} + messages[-1]['content'] + {literal(after)} }}}}", is_chat=False
    )


def _with_run_settings(formatter: Formatter) -> str:
    run = formatter.format
    template = run.chat_template.get("default") if isinstance(run.chat_template, dict) else run.chat_template
    if not template:
        raise InputError(
            "The model has several chat templates, and no default one.", "Train with --chat_template."
        )
    # The file's end token becomes the one that ends a turn, which may not be what the template means by it.
    fixed = {"eos_token": formatter.vocabulary.eos} if "eos_token" in template else {}
    fixed |= {name: value for name, value in run.variables.items() if name in _SET_BY_THE_SERVER}
    return with_defaults(template, formatter, fixed)
