"""Prepares examples from the data settings: a run's train and eval sets through the cache, or rows in memory."""

import dataclasses
import datetime
import functools
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qlora_dist.config.choices import splits_by_label
from qlora_dist.config.data import PER_DATASET_FLAGS, DatasetSpec, DataSettings, parse_dataset_specs
from qlora_dist.config.objective import OBJECTIVE_TRAITS
from qlora_dist.data.cache import (
    IGNORE_LABEL,
    Example,
    ImageStore,
    TokenizedDataset,
    cache_key,
    cache_root,
    file_digest,
    find_or_build_cache,
)
from qlora_dist.data.framing import TrainedRowFormat, adapt_formats_to_columns, defaults_not_overridden
from qlora_dist.data.images import (
    ImageFileResolver,
    ImageIndex,
    ImageInfo,
    ImageProcessorProtocol,
    ImageReadOptions,
)
from qlora_dist.data.in_memory import as_read_from_json, check_one_example
from qlora_dist.data.parse.unread import column_counts
from qlora_dist.data.parse.values import BadRow
from qlora_dist.data.read.files import read_rows
from qlora_dist.data.read.sources import DataSource, find_eval_splits, report_skipped_files, resolve_source
from qlora_dist.data.render.choices import Choices, with_choices_column
from qlora_dist.data.render.examples import RowTokenizer, TokenizerTestCase
from qlora_dist.data.render.prompt_format import (
    SHARED_DEFAULTS_KEY,
    Prompt,
    PromptDefaults,
    PromptFormat,
    PromptRenderer,
)
from qlora_dist.data.render.prompts import MixedRowTokenizer, PromptTokenizer, RolloutOptions
from qlora_dist.data.render.template import unused_template_kwargs
from qlora_dist.data.render.tokens import SpanTokenizer
from qlora_dist.data.source_plan import (
    SourcePlan,
    SourcePlanner,
    first_rows_have_images,
    trained_source_formats,
    uses_chat_template,
)
from qlora_dist.data.summary import dataset_warnings, summarise_dataset, summarise_images
from qlora_dist.data.tokenize import CACHE_RECORD_FILE, TokenCacheBuilder, check_dropped_rows
from qlora_dist.errors import InputError, UnfitFlag

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PreparedData:
    """The examples of a run, and what is known about them."""

    train: TokenizedDataset
    eval: TokenizedDataset | None
    max_length: int
    fingerprint: str  # of the tokens and masks alone: the same rows give the same one from any file
    eval_fingerprint: str | None
    summary: dict[str, Any]
    prompt_format: PromptFormat
    specimens: list[TokenizerTestCase]  # for the check of the saved tokenizer
    sources: list[SourcePlan]  # as the stores' `origins` count them

    @property
    def image_store(self) -> ImageStore:
        """The images of the training and the held-out examples."""
        return self.train.image_store

    @property
    def choices(self) -> Choices | None:
        found = self.summary.get("labels", {}).get("choices")
        return Choices(**found) if found else None

    @property
    def label_counts(self) -> dict[str, int]:
        """The training rows of each label, the commonest first. Empty unless the answers are one set of labels."""
        return self.summary.get("labels", {}).get("train", {})


@dataclass
class DataPipeline:
    """Plans how sources become tokens under the data settings, and tokenises rows that are in memory.

    Without a `processor`, an image is refused. `inherited` formats the prompts where no flag or row does.
    """

    settings: DataSettings
    tokenizer: "PreTrainedTokenizerBase"
    context_length: int | None
    vocab_size: int
    start_date: datetime.date
    objective: str = "sft"
    processor: ImageProcessorProtocol | None = None
    inherited: PromptDefaults | None = None
    rollouts: RolloutOptions | None = None
    """If given, the examples are prompts alone."""

    def __post_init__(self) -> None:
        check_max_length(self.settings.max_length, self.context_length)
        self.kind = OBJECTIVE_TRAITS[self.objective]
        image_token = self.processor.written_token if self.processor else None
        self._vocabulary = SpanTokenizer(self.tokenizer, image_token)
        templates = PromptFormat.from_settings(self.settings, self.tokenizer, self.start_date).chat_template
        self._defaults = defaults_not_overridden(self.inherited or {}, self.settings, templates)
        self._row_tokenizers: dict[str, RowTokenizer] = {}  # kept, since each one probes the chat template
        self._encoded_format: PromptFormat | None = None
        self.images: dict[int, ImageInfo] = {}
        """Those of all the rows that `encode_rows` was given, by key."""

    @property
    def prompt_format(self) -> PromptFormat:
        """The format of the rows that were last encoded or, before any, of the settings alone."""
        if self._encoded_format:
            return self._encoded_format
        formats = adapt_formats_to_columns(self._defaults, [])
        formatter = self._row_tokenizer(self.settings, formats).formatter
        return dataclasses.replace(formatter.format, stop_token_ids=formatter.stop_token_ids())

    def plan_sources(
        self, training: list[DataSource], held_out: list[DataSource], trained: Sequence[TrainedRowFormat] = ()
    ) -> tuple[SourcePlanner, list[SourcePlan], list[SourcePlan]]:
        """Returns the planner, and its plans for the training and the held-out sources."""
        formats: dict[str, str] = {}  # the inherited format strings, once they are fitted to the data
        planner = SourcePlanner(self.settings, lambda own: self._row_tokenizer(own, formats))
        training, held_out = planner.split_by_sheet(training), planner.split_by_sheet(held_out)
        if "prompt_template" in self._defaults:
            formats |= _inherited_formats(self._defaults, planner, training, trained)
        training_plans = [planner.plan(source, trained) for source in training]
        template = _template_for_images(self.processor, self.settings, self.tokenizer)
        if template and any(map(first_rows_have_images, training_plans)):
            settings = dataclasses.replace(self.settings, chat_template=template)
            planner = dataclasses.replace(planner, settings=settings)
            training_plans = [planner.plan(source, trained) for source in training]
        entries = trained_source_formats(training_plans)
        held_out_plans = [planner.plan(source, entries) for source in held_out]
        planner.check_flags([*training_plans, *held_out_plans])
        if not self.settings.has_legacy_rules:
            for plan in (*training_plans, *held_out_plans):
                _check_template_kwargs(plan)
        return planner, training_plans, held_out_plans

    def encode_rows(self, rows: Iterable[Mapping[str, object]]) -> list[Example]:
        """Tokenises rows as `sft` would a file of them, with no cache. Each must give exactly one example."""
        given = [as_read_from_json(index, row) for index, row in enumerate(rows)]
        if not given:
            return []
        path = Path("rows")
        source = DataSource(DatasetSpec(path.name), path.name, (path,), in_memory_rows=given)
        planner, [plan], _ = self.plan_sources([source], [])
        # A row may hold several, as SQuAD's do. Each of those gets the index of the row that was given.
        flat = [
            inner._replace(number=row.number)
            for row in given
            for inner in read_rows(path, dataclasses.replace(plan.options, in_memory_rows=[row]))
        ]
        chunk = plan.converter(plan.chunk(path, flat))
        if chunk.bad_rows:
            index, bad = chunk.bad_rows[0]
            raise InputError(f"rows[{index}]: {bad.cause}", bad.fix)
        examples_of = Counter(flat[position].number for position in chunk.index["row"])
        for row in given:
            limit = plan.converter.length_limit if chunk.counts["overlong"] else None
            check_one_example(row.number, examples_of[row.number], limit)
        check_dropped_rows(plan, chunk.counts)
        planner.check_no_lost_columns([plan], [+chunk.counts])

        self.images |= chunk.images
        self._encoded_format = _trained_prompt_format([plan], [plan], [+chunk.counts], chunk.specimens)
        ids = chunk.ids.astype(np.int64)
        labels = np.where(chunk.mask, ids, IGNORE_LABEL)
        starts = chunk.index["start"][1:]
        return list(map(Example, np.split(ids, starts), np.split(labels, starts)))

    def encode_prompt(self, prompt: Prompt, prompt_format: PromptFormat, name: str) -> list[int]:
        """Tokenises a prompt in memory, with its images. A refusal calls it `name`."""
        index = ImageIndex(image_rules(self.processor, self.settings)) if self.processor else None
        try:
            row: Any = as_read_from_json(0, {"prompt": prompt}).checked_values()
            row = index.mark_row_images(row, ["prompt"], (), Path.cwd()) if index else row
            ids = prompt_format.encode_prompt(self.tokenizer, row["prompt"], index)
        except BadRow as error:
            raise InputError(f"{name}: {error.cause}", error.fix) from None
        self.images |= index.images if index else {}
        return ids

    def _row_tokenizer(self, settings: DataSettings, formats: Mapping[str, Any]) -> RowTokenizer:
        if settings.prompt_template == "auto":
            settings = dataclasses.replace(settings, **formats)
        if (key := repr(settings)) not in self._row_tokenizers:
            prompt_format = PromptFormat.from_settings(settings, self.tokenizer, self.start_date, self.kind)
            prompt_format = dataclasses.replace(prompt_format, inherited=self._defaults)
            prompt_format = with_choices_column(prompt_format, (it := settings.asked_choices) and it.column)
            make: Callable[..., RowTokenizer] = RowTokenizer
            if rollouts := self.rollouts:
                sampled = MixedRowTokenizer if rollouts.takes_any_row else PromptTokenizer
                make = functools.partial(sampled, tools=rollouts.tools, keeps_answers=rollouts.keeps_answers)
            self._row_tokenizers[key] = make(
                formatter=PromptRenderer(prompt_format, self._vocabulary),
                completion_only=settings.completion_only if self.kind.imitates else None,
                length_limit=settings.max_length or self.context_length,
                overlong=settings.overlong,
                vocab_size=self.vocab_size,
                kind=self.kind,
                image_rules=image_rules(self.processor, settings) if self.processor else None,
            )
        return self._row_tokenizers[key]


def prepare_data(
    settings: DataSettings,
    tokenizer: "PreTrainedTokenizerBase",
    *,
    context_length: int | None,
    vocab_size: int,
    start_date: datetime.date,
    show_progress: bool,
    objective: str = "sft",
    for_training: bool = True,
    trained: Sequence[TrainedRowFormat] = (),
    processor: ImageProcessorProtocol | None = None,
    inherited: PromptDefaults | None = None,
    rollouts: RolloutOptions | None = None,
    stratifies: bool | None = None,
    keeps_every_row: bool = False,
) -> PreparedData:
    """Returns the examples, from the cache if it has them. `trained` is how an earlier run read its sources.

    `stratifies` is whether that run held out by label. See `DataPipeline` for `processor`, `inherited` and `rollouts`.
    `keeps_every_row` is for a second reading, in which rows are looked up by their origin: none is left out by a
    source's weight or as a duplicate, and nothing is said of them again.
    """
    pipeline = DataPipeline(
        settings, tokenizer, context_length, vocab_size, start_date, objective, processor, inherited, rollouts
    )
    training, held_out = _find_sources(settings)
    if not keeps_every_row:
        report_skipped_files([*training, *held_out], settings.has_legacy_rules)
    digests = {path: file_digest(path) for source in (*training, *held_out) for path in source.files}
    planner, training_plans, held_out_plans = pipeline.plan_sources(training, held_out, trained)
    plans = [*training_plans, *held_out_plans]
    if planner.settings.chat_template != settings.chat_template:
        logger.info("The tokenizer's chat template knows no images, so the processor's is used.")
    chat = next((plan for plan in plans if settings.chat_template or uses_chat_template(plan)), None)
    if chat and not pipeline.kind.has_score_head and (added := chat.formatter.chat.added_end_of_turn()):
        logger.info(f"The chat template does not end the last answer, so {added} is added.")

    build = TokenCacheBuilder(
        training=training_plans,
        held_out=held_out_plans,
        eval_fraction=None if keeps_every_row else settings.eval_fraction,
        deduplicate=settings.deduplicate and not keeps_every_row,
        applies_weights=not keeps_every_row,
        show_progress=show_progress,
        shows_images=bool(processor) and any(map(first_rows_have_images, training_plans)),
        stratifies=splits_by_label(settings.choices) if stratifies is None else stratifies,
    )

    def write(folder: Path) -> None:
        planner.check_large_sources_early(plans)
        try:
            build.write(folder)
        except InputError as error:
            planner.advise_roles(plans, error)
            raise
        if changed := next((path for path, digest in digests.items() if file_digest(path) != digest), None):
            raise InputError(f"{changed} changed while it was being read.", "Start again once it is written.")

    kept = rollouts and [rollouts.tools, rollouts.keeps_answers, rollouts.takes_any_row]
    key = _token_cache_key(build, digests, kept)
    while True:
        folder = find_or_build_cache(cache_root(settings.cache_dir), key, write)
        record = json.loads((folder / CACHE_RECORD_FILE).read_text())
        # Only an entry can tell which images the rows name. If those have changed, it leads to another.
        if (stamp := build.fingerprint_images(folder)) == record["image_stamp"]:
            break
        key = cache_key([key, stamp])
    counts = [source["counts"] for source in record["sources"]]
    planner.check_no_lost_columns(plans, counts)
    longest = max(part["longest"] for part in (record["train"], record["eval"]) if part)
    train = TokenizedDataset(folder, "train")
    held_out_store = TokenizedDataset(folder, "eval") if record["eval"] else None
    if rollouts:
        answered = [int((it.lengths + it.answer_lengths).max()) for it in (train, held_out_store) if it]
        longest = max(longest + rollouts.max_completion_length, *answered)
    max_length = settings.max_length or min(longest, context_length or longest)
    summary = summarise_dataset(record, plans, len(training_plans), max_length)
    if train.image_store:
        summary["pictures"] = summarise_images(train.image_store)
    for warning in () if keeps_every_row else dataset_warnings(summary, for_training):
        logger.warning(warning)
    return PreparedData(
        train=train,
        eval=held_out_store,
        max_length=max_length,
        fingerprint=record["fingerprint"],
        eval_fingerprint=record["eval_fingerprint"],
        summary=summary,
        specimens=record["specimens"],
        sources=plans,
        prompt_format=_trained_prompt_format(training_plans, plans, counts, record["specimens"]),
    )


def _trained_prompt_format(
    training: list[SourcePlan],
    plans: list[SourcePlan],
    counts: Sequence[Mapping[str, int]],
    specimens: list[TokenizerTestCase],
) -> PromptFormat:
    """The prompt format that a run stores. A prompt that comes alone is formatted as the first source's are."""
    formatter = plans[0].formatter
    shared = {} if plans[0].settings.has_legacy_rules else _shared_prompt_defaults(counts)
    if any(plan.formatter.format.system_prompt is not None for plan in plans):
        shared.pop("system_prompt", None)  # The flag has it.
    return dataclasses.replace(
        formatter.format,
        trained=[dict(entry) for entry in trained_source_formats(training)],
        stop_token_ids=formatter.stop_token_ids(),
        shared=shared,
        is_pretemplated=any(_is_pretemplated(plan, specimens) for plan in training),
    )


def _inherited_formats(
    defaults: PromptDefaults,
    planner: SourcePlanner,
    training: list[DataSource],
    trained: Sequence[TrainedRowFormat],
) -> dict[str, str]:
    """Fits the inherited format strings to the sources. Prompts that come templated already get none."""
    try:
        plans = [planner.plan(source, trained) for source in training]
    except InputError:  # Only the format string may tell which columns to read.
        return adapt_formats_to_columns(defaults, defaults["columns"])
    if any(_is_pretemplated(plan, []) for plan in plans):
        return {}
    return adapt_formats_to_columns(
        defaults, [it for plan in plans for file in plan.files.values() for it in file.columns]
    )


def _is_pretemplated(plan: SourcePlan, specimens: list[TokenizerTestCase]) -> bool:
    """Whether a source's prompts are joined as they are, being templated already or whole texts."""
    formatter = plan.formatter
    files = [file for file in plan.files.values() if file.style == "raw" and file.shape.answer]
    if any(file.preferences and file.preferences.prompt is None for file in files):
        return True
    if not files or "default" not in formatter.chat.dated_templates:
        return False
    with suppress(InputError):  # A template that no row uses may be faulty.
        return formatter.format.prompt_template == "auto" or any(
            formatter.is_templated(it["text"]) for it in specimens
        )
    return False


def _shared_prompt_defaults(counts: Sequence[Mapping[str, int]]) -> PromptDefaults:
    """Returns the system prompt and the template's variables, if every row has the same."""
    seen = {entry[:2] for own in counts for entry in column_counts(own, SHARED_DEFAULTS_KEY)}
    values = Counter(name for name, _ in seen)
    return {
        name: text if name == "system_prompt" else json.loads(text)
        for name, text in seen
        if text and values[name] == 1
    }


def _check_template_kwargs(plan: SourcePlan) -> None:
    templates = plan.formatter.format.chat_template
    if (
        uses_chat_template(plan)
        and templates
        and (unread := unused_template_kwargs(plan.settings.chat_template_kwargs or {}, templates))
    ):
        raise UnfitFlag(
            "chat_template_kwargs",
            f"sets {unread[0]!r}, which the chat template never reads.",
            "Correct the name, or leave it out.",
        )


def image_rules(processor: ImageProcessorProtocol, settings: DataSettings) -> ImageReadOptions:
    """Builds the options for reading images from the data settings."""
    resolver = ImageFileResolver(
        cache_root(settings.cache_dir).absolute() / "pictures", settings.fetch_images
    )
    return ImageReadOptions(
        processor, resolver, settings.box_units, has_legacy_rules=settings.has_legacy_rules
    )


def _template_for_images(
    processor: ImageProcessorProtocol | None, settings: DataSettings, tokenizer: "PreTrainedTokenizerBase"
) -> str | None:
    is_needed = settings.chat_template is None and "image" not in str(tokenizer.chat_template)
    return processor.own_template if processor and is_needed else None


def check_max_length(max_length: int | None, context_length: int | None) -> None:
    """Refuses a --max_length beyond the model's context."""
    if max_length and context_length and max_length > context_length:
        raise InputError(
            f"--max_length is {max_length:,}, but the model's context is {context_length:,} tokens.",
            f"Give at most {context_length}, or leave the flag out.",
        )


def _find_sources(settings: DataSettings) -> tuple[list[DataSource], list[DataSource]]:
    training = [resolve_source(spec) for spec in parse_dataset_specs(settings.dataset, "dataset")]
    if settings.eval_dataset is not None:
        return training, [
            resolve_source(it, held_out=True)
            for it in parse_dataset_specs(settings.eval_dataset, "eval_dataset")
        ]
    return training, find_eval_splits(training) if settings.eval_fraction is None else []


def _token_cache_key(build: TokenCacheBuilder, digests: dict[Path, str], rollouts: object) -> str:
    """Hashes all that the tokens depend on: no path, and the date only if the template prints one."""

    def inputs(plan: SourcePlan) -> list[object]:
        source, formatter = plan.source, plan.formatter
        return [
            [(digests[path], path.suffixes[-2:], plan.files[path]) for path in source.files],
            (source.bounds, source.sheet, source.class_names, source.spec.limit, source.spec.weight),
            {name: getattr(plan.settings, name) for name in PER_DATASET_FLAGS},
            {
                **formatter.format.to_json(),
                "date": formatter.chat.dated_templates if uses_chat_template(plan) else None,
            },
        ]

    converter = build.training[0].converter
    vocabulary = converter.formatter.vocabulary
    rules = converter.image_rules
    return cache_key(
        [
            [list(map(inputs, group)) for group in (build.training, build.held_out)],
            (vocabulary.definition, vocabulary.named_tokens, vocabulary.adds_bos, vocabulary.tokens_in_text),
            (converter.length_limit, converter.vocab_size, converter.kind.name, json.dumps(rollouts)),
            (build.eval_fraction, build.deduplicate, build.stratifies, build.training[0].settings.choices),
            build.applies_weights,
            rules and (rules.processor.identity, rules.resolver.may_fetch),
        ]
    )
