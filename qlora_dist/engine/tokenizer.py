"""The one tokenizer and framing of a run, which training, `plan` and `inspect` all get from here."""

import copy
import dataclasses
import datetime
import json
import logging
import shlex
from typing import TYPE_CHECKING

import numpy as np

from qlora_dist.checkpoint.format import RUN_RECORD_FILE, RunRecord, read_run_record
from qlora_dist.config.settings import Settings
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.data.framing import describe_prompt_defaults, has_saved_defaults, prompt_defaults_of
from qlora_dist.data.prepare import PreparedData
from qlora_dist.data.render.masks import ChatMaskerFactory
from qlora_dist.data.render.prompt_format import PromptDefaults, PromptFormat, PromptRenderer
from qlora_dist.data.render.template import choose_templates
from qlora_dist.data.render.tokens import SpanTokenizer
from qlora_dist.data.retained import RetainedSet
from qlora_dist.data.source_plan import uses_chat_template
from qlora_dist.errors import InputError
from qlora_dist.models.reward_config import choose_pad_token
from qlora_dist.models.source import (
    ModelSource,
    add_control_tokens,
    add_named_tokens,
    allow_special_tokens_in_text,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from qlora_dist.checkpoint.adapter import SavedAdapter

logger = logging.getLogger(__name__)

_MOST_SHOWN = 20


def prepare_tokenizer(source: ModelSource, settings: Settings, first_adapter: "SavedAdapter | None") -> None:
    """Give `source` the first adapter's tokenizer and template, or the base's, with the tokens that the run adds."""
    names, data = settings.model.named_tokens, settings.data
    base_run = None if first_adapter else _record_of_base_model(source)
    if not (names or first_adapter or base_run or data.chat_template or settings.model.has_score_head):
        return
    published = source.published_tokenizer
    tokenizer = first_adapter.tokenizer(source) if first_adapter else copy.deepcopy(published)
    if base_run:  # Its framing is inherited instead, so that a flag can set it aside.
        tokenizer.chat_template = base_run.prompt_format["chat_template"]
    elif data.chat_template is None and tokenizer.chat_template != published.chat_template:
        logger.info("The chat template is that of the first adapter, and not the base's.")
    templates = choose_templates(
        data.chat_template, tokenizer.chat_template, has_bos=bool(tokenizer.bos_token)
    )
    template = templates.get("default") if isinstance(templates, dict) else templates
    add_named_tokens(tokenizer, names, template)
    beyond_the_base = tokenizer.get_added_vocab().keys() - published.get_added_vocab().keys()
    if data.rules >= 3 and (data.chat_template or beyond_the_base):
        beyond_the_base -= set(_add_template_tokens(source, tokenizer, settings))
    allow_special_tokens_in_text(tokenizer, {*names, *beyond_the_base}, template)
    if settings.model.has_score_head:
        tokenizer.pad_token = choose_pad_token(source.config, tokenizer, str(templates))
    source.run_tokenizer = tokenizer
    if added := [*names, *source.template_tokens]:
        ids = zip(added, source.named_token_ids, strict=True)
        known = len(published)
        shown = [f"{name!r} is token {index}{' (new)' * (index >= known)}" for name, index in ids]
        logger.info(f"--train_tokens: {_shorten_list(shown)}.")


def _add_template_tokens(
    source: ModelSource, tokenizer: "PreTrainedTokenizerBase", settings: Settings
) -> list[str]:
    """Add those of --chat_template that the tokenizer lacks. Returns all with which the template marks turns."""
    given = PromptFormat.from_settings(settings.data, tokenizer, datetime.date.today())
    vocabulary = SpanTokenizer(tokenizer)
    controls = PromptRenderer(given, vocabulary).chat.control_tokens()
    if settings.data.chat_template is None or settings.model.train_tokens == "none":
        return controls
    # A model that has learned some as pieces, as Llama 2 has [INST], would only lose by new ones.
    own = PromptRenderer(dataclasses.replace(given, chat_template=tokenizer.chat_template), vocabulary).chat
    known = {*vocabulary.added_ids, *([] if own.non_stopping_ending() else own.control_tokens())}
    source.template_tokens = tuple(it for it in controls if it not in known)
    if source.template_tokens and settings.model.freeze_embeddings:
        raise InputError(
            f"The chat template needs the new tokens {_shorten_list(list(source.template_tokens))},"
            " whose embeddings --freeze_embeddings would leave untrained.",
            "Remove --freeze_embeddings, or use the model's own template.",
        )
    if source.template_tokens:
        add_control_tokens(tokenizer, source.template_tokens)
        stops = PromptRenderer(given, SpanTokenizer(tokenizer)).stop_token_ids()
        source.new_stop_token_ids = tuple(it for it in stops if it not in vocabulary.added_ids.values())[:1]
    return controls


def _record_of_base_model(source: ModelSource) -> RunRecord | None:
    """That which made the base, if it wrote its framing into the chat template."""
    template = source.file("chat_template.jinja")  # `plan` may have no tokenizer.
    path = template and has_saved_defaults(template.read_bytes()) and source.file(RUN_RECORD_FILE)
    return read_run_record(path.parent) if path else None


def inherited_framing(
    source: ModelSource, first_adapter: "SavedAdapter | None", stored: RunRecord | None = None
) -> PromptDefaults:
    """That of the adapter or the model that the run starts from. A `stored` run keeps what it began with."""
    if stored:
        return PromptFormat.from_json(stored.prompt_format).inherited
    earlier = first_adapter.record if first_adapter else _record_of_base_model(source)
    return prompt_defaults_of(PromptFormat.from_json(earlier.prompt_format)) if earlier else {}


def check_framing(source: ModelSource, data: PreparedData) -> None:
    """Refuse answers at whose end generation couldn't stop, and say what frames the prompts beside the flags."""
    run = data.prompt_format
    for plan in filter(uses_chat_template, data.sources) if run.rules >= 3 and not run.is_scored else ():
        _refuse_missing_stop_token(plan.converter.formatter.chat, source)
    if inherited := describe_prompt_defaults(run.inherited):
        logger.info(f"Prompts are framed as for the adapter or model that this run starts from: {inherited}.")
    if shared := [name for name, value in run.shared.items() if value != run.inherited.get(name)]:
        logger.info(
            f"All rows have the same {' and '.join(sorted(shared))}, which the saved model gets as its default."
        )
    warn_about_unused_tokens(source, data.train)


def read_retained_set(settings: Settings, source: ModelSource, run: PromptFormat) -> RetainedSet:
    """Read --retain_dataset with the tokenizer and the framing of a run."""
    return RetainedSet.read(
        settings, source.tokenizer, run, context_length=source.context_length, vocab_size=source.vocab_size
    )


def _refuse_missing_stop_token(chat: ChatMaskerFactory, source: ModelSource) -> None:
    if ending := chat.non_stopping_ending():
        known = source.tokenizer.get_added_vocab()
        lacking = [it for it in dict.fromkeys([*chat.control_tokens(), ending]) if it not in known]
        names = json.dumps([*source.settings.named_tokens, *lacking], ensure_ascii=False)
        raise InputError(
            f"The chat template ends an answer with {ending!r}, which is no special token,"
            " so generation would never stop.",
            f"Give --train_tokens {shlex.quote(names)}, or a --chat_template that ends answers with"
            " {{ eos_token }}.",
        )


def warn_about_unused_tokens(source: ModelSource, examples: TokenizedDataset) -> None:
    """Name the tokens of --train_tokens that no training example has."""
    names = dict(zip(source.named_token_ids, source.settings.named_tokens, strict=False))
    unseen = np.array(list(names), np.int64)
    for index in range(len(examples)):
        if not len(unseen):
            return
        unseen = unseen[~np.isin(unseen, examples[index].input_ids)]
    if len(unseen):
        shown = [repr(names[token]) for token in unseen.tolist()]
        logger.warning(
            f"--train_tokens names {_shorten_list(shown)}, which never occurs"
            " as a token in the training data, so the model won't learn to read or write it."
            "\nFix: Check the spelling against `qlora-dist inspect`."
        )


def _shorten_list(items: list[str]) -> str:
    rest = len(items) - _MOST_SHOWN
    return ", ".join(items[:_MOST_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")
