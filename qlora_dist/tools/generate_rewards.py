"""`generate` with a reward model: each row of --dataset gets the reward of its own answer."""

import dataclasses
import functools
import json
import logging
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from qlora_dist.checkpoint.folder import adapter_digest
from qlora_dist.config.commands import DecodingSettings, GenerateModelSettings, OutputSettings, PromptSettings
from qlora_dist.config.data import FILE_READING_FLAGS, DataSettings
from qlora_dist.config.flags import split_comma_list
from qlora_dist.config.settings import Settings
from qlora_dist.data.framing import source_formats
from qlora_dist.data.generated_rows import read_formatted_prompts
from qlora_dist.data.parse.columns import ColumnUsage
from qlora_dist.data.parse.conversation import read_conversation
from qlora_dist.data.parse.preferences import PreferenceColumns, PreferenceFlags, has_rated_completions
from qlora_dist.data.parse.shapes import RowSchema, detect_schema
from qlora_dist.data.parse.values import BadRow
from qlora_dist.data.render.prompt_format import PromptFormat
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.resolve import InferenceModel
from qlora_dist.errors import InputError
from qlora_dist.eval.eval_set import merge_output_columns
from qlora_dist.models.load import model_fingerprint
from qlora_dist.models.weight_files import WeightFiles
from qlora_dist.rl.reward_model import ModelInputs, RewardModel, RewardTokenizer
from qlora_dist.tools.generate_output import OutputFile, Sample, csv_line

logger = logging.getLogger(__name__)

_REWARD_COLUMNS = ("reward", "rejected_reward")
# For each rank. A kill loses one portion.
_ROWS_IN_PORTION = 256
_NO_ANSWER_FIX = (
    "Give each row an answer: a column such as `completion`, messages that end in one, or a pair."
)


@dataclass(frozen=True)
class RewardedRow:
    """One result of `generate` with a reward model."""

    row: dict[str, object]
    """The columns of its row in --dataset."""
    reward: float
    """Of the row's own answer or, in a pair, of the chosen one."""
    rejected_reward: float | None = None

    def to_json(self) -> dict[str, object]:
        rewards = {name: it for name in _REWARD_COLUMNS if (it := getattr(self, name)) is not None}
        return merge_output_columns(self.row, rewards)


def refuse_flags_of_completions(
    subject: InferenceModel, asked: PromptSettings, wanted: DecodingSettings, output: OutputSettings
) -> None:
    if asked.dataset is None:
        raise InputError(
            f"{subject.name} is a reward model, which scores answers and writes none.",
            "Give rows with their answers as --dataset.",
        )
    idle = [(asked, ("max_image_pixels", "image_folder", "fetch_images"))]
    for section, names in (*idle, (wanted, vars(wanted)), (output, vars(output))):
        for name in sorted(set(names) - {"json", "output"}):
            if getattr(section, name) != getattr(type(section), name):
                raise InputError(
                    f"--{name} has no meaning for a reward model, which scores text.", "Remove it."
                )


class RewardJob:
    """The rows of --dataset, all read and encoded before the weights load. All ranks make one, and run it."""

    def __init__(
        self,
        subject: InferenceModel,
        flags: GenerateModelSettings,
        asked: PromptSettings,
        ranks: Ranks,
        date: str,
    ) -> None:
        self._ranks, self._date = ranks, date
        self._model = RewardModel.open(subject, ranks, flags.quantization, flags.dtype)
        with ranks.local_main_first():
            self._tokenizer = RewardTokenizer(subject, date)
            self._rows, self._texts = self._read(asked)
        self._tokens = _digest([[it["input_ids"].tolist() for it in own] for own in self._texts])
        if len(set(ranks.gather(self._tokens))) > 1:
            raise InputError("The ranks see different rows.", "Give every node the same files.")

    def run(
        self,
        layout: Settings,
        file: OutputFile | None,
        on_first_rank: Callable[[Callable[[], Any]], Any],
        goes_on: Callable[[], bool],
    ) -> Iterator[RewardedRow]:
        """Yields the rows in order, those that an earlier start wrote first. Only rank 0 has the `file`."""
        ranks, model = self._ranks, self._model
        done: list[list[Sample]] = on_first_rank(lambda: self._resume(file) if file else [])
        yield from self._rewarded(done, 0)
        if is_loaded := len(done) < len(self._rows):
            model.load(layout, max(len(it["input_ids"]) for own in self._texts for it in own))
        while (first := len(done)) < len(self._rows) and not ranks.max(not goes_on())[0]:
            texts = self._texts[first : first + _ROWS_IN_PORTION * ranks.world_size]
            with ranks.watchdog.expecting_progress():
                rewards = model.score([it for own in texts for it in own])
            if not all(map(math.isfinite, rewards)):
                raise InputError(
                    f"{model.subject.name} gives a reward that isn't finite.", "Try a wider --dtype."
                )
            each = iter(rewards)
            portion = [
                [Sample(0, "", True, {it: next(each) for it in _REWARD_COLUMNS[: len(own)]})] for own in texts
            ]
            on_first_rank(functools.partial(self._append, file, portion, first))
            done += portion
            yield from self._rewarded(portion, first)
        if is_loaded:
            model.close()
        if done:
            mean = statistics.fmean(it.scores["reward"] for [it] in done)
            logger.info(f"The mean reward is {mean:.4f}, over {len(done):,} rows.")

    def _read(self, asked: PromptSettings) -> tuple[list[dict[str, object]], list[list[ModelInputs]]]:
        run = self._tokenizer.run_format or PromptFormat(chat_template=None, date=self._date)
        if asked.chat_template_kwargs and not self._tokenizer.run_format:
            raise InputError(
                "A published reward model reads its template as it is.", "Remove --chat_template_kwargs."
            )
        formats = [
            dataclasses.replace(
                own.with_overrides(asked.system_prompt, asked.chat_template_kwargs),
                prompt_column=asked.prompt_column or own.prompt_column,
                ignore_columns=own.ignore_columns + split_comma_list(asked.ignore_columns),
            )
            for own in source_formats(run)
        ]
        assert asked.dataset is not None
        reading = DataSettings(dataset=asked.dataset, **{it: getattr(asked, it) for it in FILE_READING_FLAGS})
        rows, texts, limit = [], [], self._model.max_tokens
        for number, (prompt_format, read) in enumerate(read_formatted_prompts(reading, formats), start=1):
            try:
                own = [self._encode(prompt_format, *side) for side in self._sides(prompt_format, read.row)]
            except BadRow as error:
                raise InputError(f"Row {number}: {error.cause}", error.fix) from None
            if limit and (length := max(len(it["input_ids"]) for it in own)) > limit:
                raise InputError(
                    f"Row {number} has {length:,} tokens, and the model's context is {limit:,}.",
                    "Shorten it or leave it out: the reward of a part would not be the row's.",
                )
            rows.append(read.row)
            texts.append(own)
        if not rows:
            raise InputError("--dataset has no rows.", "Check its path and split.")
        return rows, texts

    def _sides(
        self, prompt_format: PromptFormat, row: Mapping[str, object]
    ) -> list[tuple[Mapping[str, object], RowSchema, bool]]:
        """Each answer as a row of its own, with its schema, and whether its prompt was cut out of a whole text."""
        if has_rated_completions(dict(row)):
            raise BadRow(
                "It has several completions, and a row gets one reward.",
                "Give each completion a row of its own. `evaluate` scores such rows as pairs.",
            )
        record, hints = self._model.subject.record, prompt_format.hints
        named = [record.settings.get(it) for it in ("chosen_column", "rejected_column")] if record else []
        for flags in (PreferenceFlags(*named), PreferenceFlags()):
            if pair := PreferenceColumns.detect(row, flags, hints):
                return [(it.row, pair.shape, pair.prompt is None) for it in pair.split_sides(row)]
        shape = detect_schema(row, hints)
        if shape is None or not (shape.answer or shape.kind == "conversation"):
            raise BadRow("It has no answer to score.", _NO_ANSWER_FIX)
        return [(row, shape, False)]

    def _encode(
        self, prompt_format: PromptFormat, row: Mapping[str, object], shape: RowSchema, is_cut_out: bool
    ) -> ModelInputs:
        """As in training if a run of ours made the model, and else as its template renders the conversation."""
        if shape.kind == "token ids":
            return {"input_ids": np.array(row["input_ids"], np.int64)}
        *asked, answer = read_conversation(
            ColumnUsage(row, prompt_format.hints.ignored),
            shape,
            prompt_format.system_prompt,
            "\n\n",
            drops_system=False,
        ).messages
        if answer["role"] != "assistant":
            raise BadRow("It has no answer to score.", _NO_ANSWER_FIX)
        if self._tokenizer.run_format:
            usage = ColumnUsage(row, prompt_format.hints.ignored)
            renderer = prompt_format.renderer(self._tokenizer.tokenizer, None)
            is_whole_text = is_cut_out and prompt_format.prompt_template == "auto"
            style = (
                "raw"
                if is_whole_text and isinstance(row[shape.main], str)
                else renderer.choose_style(shape, [usage])
            )
            [text] = renderer.render_examples(usage, shape, style, None, Counter())
            if text.text:
                return {"input_ids": renderer.vocabulary.encode([text]).ids.astype(np.int64)}
        # Also where training would have found nothing to learn, as in an empty answer.
        is_one_text = shape.answer and [it["role"] for it in asked] == ["user"]
        return self._tokenizer.encode(asked[0]["content"] if is_one_text else asked, [answer])

    def _resume(self, file: OutputFile) -> list[list[Sample]]:
        subject = self._model.subject
        weights = model_fingerprint(
            subject.source, WeightFiles(subject.source.weight_files(), subject.source.config)
        )
        job = {
            "the reward model": _digest(
                [weights, subject.adapter and adapter_digest(subject.adapter.folder)]
            ),
            "--quantization or --dtype": _digest([self._model.precision]),
            "the data": _digest([self._rows, self._tokens]),
        }
        file.refuse_other_job(
            [f"{name} has changed" for name in job if file.job and file.job.get(name) != job[name]]
        )
        header = "\ufeff".encode() + csv_line(self._columns) if _is_csv(file) else b""
        file.resume(job | {"date": self._date}, [header, *self._lines(file, file.done, 0)])
        if file.done:
            logger.info(
                f"{file.path} has {len(file.done):,} of {len(self._rows):,} rows from an earlier start."
            )
        return list(file.done)

    def _append(self, file: OutputFile | None, portion: list[list[Sample]], first: int) -> None:
        if file:
            file.append(portion, self._lines(file, portion, first))
            logger.info(f"{first + len(portion):,} of {len(self._rows):,} rows are done.")

    def _rewarded(self, portion: Sequence[Sequence[Sample]], first: int) -> Iterator[RewardedRow]:
        return (RewardedRow(self._rows[place], **it[0].scores) for place, it in enumerate(portion, first))

    def _lines(self, file: OutputFile, portion: Sequence[Sequence[Sample]], first: int) -> Iterator[bytes]:
        for line in (it.to_json() for it in self._rewarded(portion, first)):
            if _is_csv(file):
                yield csv_line(map(line.get, self._columns))
            else:
                yield f"{json.dumps(line, ensure_ascii=False, default=str)}\n".encode(
                    errors="backslashreplace"
                )

    @functools.cached_property
    def _columns(self) -> list[str]:
        lines = (
            RewardedRow(row, *[0.0] * len(own)).to_json()
            for row, own in zip(self._rows, self._texts, strict=True)
        )
        names = dict.fromkeys(name for line in lines for name in line)
        return sorted(names, key=_REWARD_COLUMNS.__contains__)


def _is_csv(file: OutputFile) -> bool:
    return file.path.suffix.lower() == ".csv"


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, default=str).encode())
