"""Which chat template a run uses: the model's, Jinja text, a file, or one that is known by name."""

import difflib
import importlib.util
import re
from pathlib import Path

from qlora_dist.errors import InputError

# A tokenizer has one template, several by name, or none.
Templates = str | dict[str, str] | None

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def choose_templates(given: str | None, own: Templates, *, has_bos: bool) -> Templates:
    """Resolves `--chat_template`, which is `given`, for a tokenizer whose templates are `own`."""
    if given is None:
        return own
    text = _read(given, own)
    # Jinja prints a missing variable as nothing, but fails to add it to a string, here and in a server.
    if not has_bos and re.search(r"bos_token\s*\+|\+\s*bos_token", text):
        return "{% set bos_token = bos_token | default('') %}{{ '' }}" + text
    return text


def _read(given: str, own: Templates) -> str:
    """A file wins over a name."""
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).expanduser().read_text("utf-8-sig")
    except (FileNotFoundError, IsADirectoryError):
        return _by_name(given, own if isinstance(own, dict) else {})
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"--chat_template is neither Jinja text nor a UTF-8 file: {error}",
            "Give the path of a .jinja file.",
        ) from None


def template_name(templates: Templates, *, has_tools: bool) -> str:
    """Which of a tokenizer's templates renders a row, by the rule of `apply_chat_template`."""
    return "tool_use" if has_tools and isinstance(templates, dict) and "tool_use" in templates else "default"


def trl_templates() -> dict[str, Path]:
    """The files of the templates that trl ships, by name. Importing trl would take seconds."""
    spec = importlib.util.find_spec("trl")
    folders = (spec and spec.submodule_search_locations) or []
    return {path.stem: path for it in folders for path in sorted(Path(it, "chat_templates").glob("*.jinja"))}


def _by_name(name: str, own: dict[str, str]) -> str:
    texts, files = {"chatml": CHATML, **own}, trl_templates()
    if name in texts:
        return texts[name]
    if name in files:
        return files[name].read_text("utf-8")
    names = [*texts, *(it for it in files if not it.endswith("_training"))]
    close = difflib.get_close_matches(Path(name).name.removesuffix(".jinja").lower(), names, n=6)
    raise InputError(
        f"--chat_template {name} is neither Jinja text nor a file, nor a known name.",
        f"Give the path of a .jinja file, or a name. {'The closest' if close else 'The names'} are "
        f"{', '.join(close or names)}.",
    )
