"""A run's chat templates, and the choice of one, with its variables, for each row."""

import datetime
import re
import shlex
from collections.abc import Mapping

from qlora_dist.config.data import RESERVED_VARIABLES
from qlora_dist.data.render.chat.choice import Templates, template_name
from qlora_dist.data.render.chat.masks import ChatMasker
from qlora_dist.data.render.chat.template import ChatTemplate, map_leaves, with_fixed_date
from qlora_dist.data.render.vocabulary import Vocabulary
from qlora_dist.data.rows.values import BadRow
from qlora_dist.errors import InputError

_MASKERS_KEPT = 64  # each row may have variables of its own


class ChatMaskers:
    """Makes a masker for each template and set of variables that the rows call for."""

    def __init__(
        self,
        templates: Templates,
        date: datetime.date,
        variables: Mapping[str, object],
        vocabulary: Vocabulary,
        *,
        exact_context: bool | None,
        is_strict: bool,
    ) -> None:
        named = templates if isinstance(templates, dict) else {"default": templates}
        self.dated_templates = {name: with_fixed_date(text, date) for name, text in named.items() if text}
        self._variables = variables
        self._vocabulary = vocabulary
        self._exact_context = exact_context
        self._is_strict = is_strict
        self._maskers: dict[tuple[str, str], ChatMasker] = {}

    def for_row(
        self, *, has_tools: bool = False, variables: Mapping[str, object] | None = None
    ) -> ChatMasker:
        """The masker for a row. The row's own `variables` go over the run's."""
        name = template_name(self.dated_templates, has_tools=has_tools)
        key = (name, repr(variables) if variables else "")
        if key not in self._maskers:
            if len(self._maskers) == _MASKERS_KEPT:
                self._maskers.popitem()
            self._maskers[key] = self._make(name, variables or {})
        return self._maskers[key]

    def usable(self) -> list[ChatMasker]:
        """Those for rows without and with tools. Data that needs a faulty one gets its error from `for_row`."""
        found = []
        for has_tools in (False, True):
            try:
                found.append(self.for_row(has_tools=has_tools))
            except InputError:
                continue
        return list(dict.fromkeys(found))

    def added_ending(self) -> str | None:
        """What is put after the last answer, if the template leaves that open."""
        ending = self.for_row(has_tools="default" not in self.dated_templates).markers.text
        return None if ending.last else ending.earlier or self._vocabulary.eos

    def control_tokens(self) -> list[str]:
        """What the templates mark turns with, whether or not the tokenizer has it."""
        return list(dict.fromkeys(it for masker in self.usable() for it in masker.markers.control_tokens))

    def endless(self) -> str | None:
        """The text with which a template ends an answer, if that is no token at which generation could stop."""
        endings = (masker.markers.text.last for masker in self.usable())
        return next((it for it in endings if it and it not in self._vocabulary.added_ids), None)

    def _make(self, name: str, own_variables: Mapping[str, object]) -> ChatMasker:
        if name not in self.dated_templates:
            raise self._no_template()
        if reserved := RESERVED_VARIABLES.intersection(own_variables):
            raise BadRow(f"The row's chat_template_kwargs set {sorted(reserved)}.", "Remove those keys.")
        variables = {**self._variables, **map_leaves(dict(own_variables), self._vocabulary.disguise_leaf)}
        template = ChatTemplate(
            self.dated_templates[name],
            self._vocabulary.named_tokens,
            variables,
            needs_tools=name == "tool_use",
            picture_token=self._vocabulary.picture_token,
        )
        # A switch that the template lacks loses nothing, but a text that it never prints is lost.
        lost = [it for it in template.unread_variables if _holds_text(own_variables.get(it))]
        if lost and self._is_strict:
            raise BadRow(
                f"The chat template never reads {lost[0]!r} of the row's chat_template_kwargs.",
                f"Give a --chat_template that does, or leave it out with --ignore_columns {shlex.quote(lost[0])}.",
            )
        try:
            return ChatMasker(
                template, self._vocabulary, exact_context=self._exact_context, is_strict=self._is_strict
            )
        except InputError as error:
            if own_variables:  # the template may be sound, and only this row's variables at fault
                raise BadRow(f"With the row's chat_template_kwargs: {error.cause}", error.fix) from None
            raise

    def _no_template(self) -> InputError:
        if self.dated_templates:
            return InputError(
                f"The model has the chat templates {', '.join(self.dated_templates)}, but no default one.",
                "Name one with --chat_template.",
            )
        return InputError(
            "The data needs a chat template, and the model has none.",
            "Use the model's instruct version, or give --chat_template a file or a name, such as chatml. "
            "The smallest template, which needs no new tokens, is --chat_template "
            "'{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}'.",
        )


def _holds_text(value: object) -> bool:
    """Anything but a short word in lower case, such as `high`, which is a setting."""
    if isinstance(value, dict | list):
        return bool(value)
    return isinstance(value, str) and not re.fullmatch("[a-z]{0,8}", value)
