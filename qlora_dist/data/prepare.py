"""From the data settings to tokenised examples, through the cache."""

import dataclasses
import datetime
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qlora_dist.config.data import DataSettings, parse_sources
from qlora_dist.data.cache.build import RECORD_FILE, Build
from qlora_dist.data.cache.entries import cache_key, cache_root, file_digest, find_or_build
from qlora_dist.data.cache.store import TokenStore
from qlora_dist.data.file_plan import check_flags_apply, plan_file, read_options
from qlora_dist.data.read.sources import Source, find_own_held_out, find_source
from qlora_dist.data.render.convert import Converter
from qlora_dist.data.render.prompt_format import Formatter, PromptFormat
from qlora_dist.data.render.serving import Specimen
from qlora_dist.data.render.vocabulary import Vocabulary
from qlora_dist.data.summary import summarise, warnings
from qlora_dist.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PreparedData:
    train: TokenStore
    eval: TokenStore | None
    max_length: int
    fingerprint: str  # of the tokens and masks alone: the same rows give the same one from any file
    eval_fingerprint: str | None
    summary: dict[str, Any]
    prompt_format: PromptFormat
    specimens: list[Specimen]  # for the check of the saved tokenizer


def prepare_data(
    settings: DataSettings,
    tokenizer: "PreTrainedTokenizerBase",
    *,
    context_length: int | None,
    vocab_size: int,
    start_date: datetime.date,
    show_progress: bool,
    for_training: bool = True,
) -> PreparedData:
    if settings.max_length and context_length and settings.max_length > context_length:
        raise InputError(
            f"--max_length is {settings.max_length:,}, but the model's context is {context_length:,} tokens.",
            f"Give at most {context_length}, or leave the flag out.",
        )
    training, held_out = _find_sources(settings)
    digests = {path: file_digest(path) for source in (*training, *held_out) for path in source.files}
    formatter = Formatter(PromptFormat.from_settings(settings, tokenizer, start_date), Vocabulary(tokenizer))
    options = read_options(settings, formatter.format.hints)
    plans = {path: plan_file(path, options, formatter) for path in digests}
    check_flags_apply(settings, plans)
    if settings.chat_template or any(plan.style == "chat" for plan in plans.values()):
        for warning in formatter.chat.warnings(is_models_own=settings.chat_template is None):
            logger.warning(warning)

    build = Build(
        training=training,
        held_out=held_out,
        eval_fraction=settings.eval_fraction,
        plans=plans,
        options=options,
        converter=Converter(
            formatter=formatter,
            completion_only=settings.completion_only,
            length_limit=settings.max_length or context_length,
            overlong=settings.overlong,
            vocab_size=vocab_size,
        ),
        drop_bad_rows=settings.bad_rows == "drop",
        show_progress=show_progress,
    )

    def write(folder: Path) -> None:
        build.write(folder)
        if changed := next((path for path, digest in digests.items() if file_digest(path) != digest), None):
            raise InputError(f"{changed} changed while it was being read.", "Start again once it is written.")

    folder = find_or_build(cache_root(settings.cache_dir), _key(build, digests), write)
    record = json.loads((folder / RECORD_FILE).read_text())
    max_length = settings.max_length or max(
        part["longest"] for part in (record["train"], record["eval"]) if part
    )
    summary = summarise(record, training, held_out, plans, max_length)
    for warning in warnings(summary, for_training):
        logger.warning(warning)
    trained = dict.fromkeys((plans[path].shape, plans[path].style) for it in training for path in it.files)
    return PreparedData(
        train=TokenStore(folder, "train"),
        eval=TokenStore(folder, "eval") if record["eval"] else None,
        max_length=max_length,
        fingerprint=record["fingerprint"],
        eval_fingerprint=record["eval_fingerprint"],
        summary=summary,
        specimens=record["specimens"],
        prompt_format=dataclasses.replace(
            formatter.format,
            trained=[{**dataclasses.asdict(shape), "style": style} for shape, style in trained],
            stop_token_ids=formatter.stop_token_ids(),
        ),
    )


def _find_sources(settings: DataSettings) -> tuple[list[Source], list[Source]]:
    specs = parse_sources(settings.dataset, "dataset")
    training = [find_source(spec) for spec in specs]
    if settings.eval_dataset is not None:
        return training, [
            find_source(it, held_out=True) for it in parse_sources(settings.eval_dataset, "eval_dataset")
        ]
    return training, find_own_held_out(specs, training) if settings.eval_fraction is None else []


def _key(build: Build, digests: dict[Path, str]) -> str:
    """Names no path, and a date only if the template in use prints one."""
    converter = build.converter
    formatter, vocabulary = converter.formatter, converter.formatter.vocabulary
    uses_chat = any(plan.style == "chat" for plan in build.plans.values())
    sources = [
        [
            (
                [(digests[path], path.suffixes[-2:], build.plans[path]) for path in it.files],
                it.bounds,
                it.limit,
                it.weight,
            )
            for it in group
        ]
        for group in (build.training, build.held_out)
    ]
    return cache_key(
        [
            sources,
            {**formatter.format.to_json(), "date": formatter.chat.dated_templates if uses_chat else None},
            (vocabulary.definition, vocabulary.named_tokens, vocabulary.adds_bos),
            (converter.completion_only, converter.length_limit, converter.overlong, converter.vocab_size),
            (build.options.encoding, build.options.sample_by, build.eval_fraction, build.drop_bad_rows),
        ]
    )
