"""A run's chat templates, and the choice of one, with its variables, for each row."""

import datetime
import shlex
from collections.abc import Iterator, Mapping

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
        exact_context: bool,
    ) -> None:
        named = templates if isinstance(templates, dict) else {"default": templates}
        self.dated_templates = {name: with_fixed_date(text, date) for name, text in named.items() if text}
        self._variables = variables
        self._vocabulary = vocabulary
        self._exact_context = exact_context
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

    def warnings(self, *, is_models_own: bool) -> Iterator[str]:
        """What is amiss between the template and the tokenizer."""
        markers = self.for_row(has_tools="default" not in self.dated_templates).markers
        ending = markers.text
        if markers.unknown_tokens and not is_models_own:
            yield (
                f"The tokenizer has no token for {', '.join(markers.unknown_tokens)} in the chat template, so "
                "each is learned as pieces of ordinary text. To add them as tokens, and train their "
                f"embeddings too, give --train_tokens {shlex.quote(','.join(markers.unknown_tokens))}."
            )
        if not ending.last:
            added = ending.earlier or self._vocabulary.eos
            yield f"The chat template does not end the last answer, so {added} is added."
        elif ending.last not in self._vocabulary.added_ids:
            yield (
                f"The chat template ends an answer with {ending.last!r}, which is no special token of this "
                "tokenizer, so generation will not stop there. Add it with --train_tokens, or end answers with "
                "{{ eos_token }} in the template."
            )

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
        try:
            return ChatMasker(template, self._vocabulary, exact_context=self._exact_context)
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
