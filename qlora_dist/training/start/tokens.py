"""The one tokenizer of a run, which training, `plan` and `inspect` all get from here."""

import copy
import json
import logging
import shlex
from typing import TYPE_CHECKING

import numpy as np

from qlora_dist.config.settings import Settings
from qlora_dist.data.cache.store import TokenStore
from qlora_dist.data.render.chat.choice import choose_templates
from qlora_dist.data.render.prompt_format import PromptFormat
from qlora_dist.model.source import ModelSource
from qlora_dist.model.tokenizer import add_named_tokens, allow_in_text

if TYPE_CHECKING:
    from qlora_dist.checkpoint.saved_adapter import SavedAdapter

logger = logging.getLogger(__name__)

_MOST_SHOWN = 20


def settle_tokenizer(source: ModelSource, settings: Settings, first_adapter: "SavedAdapter | None") -> None:
    """Give `source` the first adapter's tokenizer and template, or the base's, with the tokens of --train_tokens."""
    names = settings.model.named_tokens
    if not (names or first_adapter):
        return
    published = source.published_tokenizer
    tokenizer = first_adapter.tokenizer(source) if first_adapter else copy.deepcopy(published)
    if settings.data.chat_template is None and tokenizer.chat_template != published.chat_template:
        logger.info("The chat template is that of the first adapter, and not the base's.")
    templates = choose_templates(
        settings.data.chat_template, tokenizer.chat_template, has_bos=bool(tokenizer.bos_token)
    )
    template = templates.get("default") if isinstance(templates, dict) else templates
    add_named_tokens(tokenizer, names, template)
    beyond_the_base = tokenizer.get_added_vocab().keys() - published.get_added_vocab().keys()
    allow_in_text(tokenizer, {*names, *beyond_the_base}, template)
    source.run_tokenizer = tokenizer
    if names:
        ids = zip(names, source.named_token_ids, strict=True)
        known = len(published)
        shown = [f"{name!r} is token {index}{' (new)' * (index >= known)}" for name, index in ids]
        logger.info(f"--train_tokens: {_first_few(shown)}.")


def warn_of_another_format(first_adapter: "SavedAdapter | None", now: PromptFormat) -> None:
    """A first adapter passes on its chat template, but not how its prompts were framed."""
    if not (first_adapter and first_adapter.record):
        return
    before = PromptFormat.from_json(first_adapter.record.prompt_format)
    styles, own_styles = ([entry["style"] for entry in it.trained] for it in (before, now))
    flags = ["--prompt_template", styles[0]] if styles and set(styles).isdisjoint(own_styles) else []
    if before.system_prompt is not None and now.system_prompt is None:
        flags += ["--system_prompt", before.system_prompt]
    if before.chat_template_kwargs and not now.chat_template_kwargs:
        flags += ["--chat_template_kwargs", json.dumps(before.chat_template_kwargs)]
    if flags:
        logger.warning(
            f"The adapter in {first_adapter.folder} learned from prompts that were framed otherwise than these."
            f"\nFix: To frame them alike, give {shlex.join(flags)}"
        )


def warn_about_unused_tokens(source: ModelSource, examples: TokenStore) -> None:
    """Name the tokens of --train_tokens that no training example has."""
    names = dict(zip(source.named_token_ids, source.settings.named_tokens, strict=True))
    unseen = np.array(list(names), np.int64)
    for index in range(len(examples)):
        if not len(unseen):
            return
        unseen = unseen[~np.isin(unseen, examples[index].input_ids)]
    if len(unseen):
        shown = [repr(names[token]) for token in unseen.tolist()]
        logger.warning(
            f"--train_tokens names {_first_few(shown)}, which never occurs"
            " as a token in the training data, so the model won't learn to read or write it."
            "\nFix: Check the spelling against `qlora-dist inspect`."
        )


def _first_few(items: list[str]) -> str:
    rest = len(items) - _MOST_SHOWN
    return ", ".join(items[:_MOST_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")
