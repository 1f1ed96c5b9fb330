"""`generate` with a reward model: each row of --dataset gets the reward of its own answer."""

import contextlib
import functools
import logging
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qlora_dist.checkpoint.folder import adapter_digest
from qlora_dist.config.commands import DecodingSettings, GenerateModelSettings, OutputSettings, PromptSettings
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
from qlora_dist.tools.generate.job import ComputePortion
from qlora_dist.tools.generate.output import OutputFile, Sample, digest_of
from qlora_dist.tools.generate.prompts import dataset_settings, with_prompt_flags

logger = logging.getLogger(__name__)

_REWARD_COLUMNS = ("reward", "rejected_reward")
# For each rank.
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
    """The `Job` of a reward model. A row has one sample, whose scores are its rewards."""

    unit = "rows"

    def __init__(
        self,
        subject: InferenceModel,
        flags: GenerateModelSettings,
        asked: PromptSettings,
        layout: Settings,
        ranks: Ranks,
        date: str,
    ) -> None:
        self._layout, self._date = layout, date
        self._model = RewardModel.open(subject, ranks, flags.quantization, flags.dtype)
        with ranks.local_main_first():
            self._tokenizer = RewardTokenizer(subject, date)
            self._rows, self._texts = self._read(asked)
        self.count = len(self._rows)
        self._tokens = digest_of([[[it["input_ids"].tolist() for it in own] for own in self._texts]])
        if len(set(ranks.gather(self._tokens))) > 1:
            raise InputError("The ranks see different rows.", "Give every node the same files.")

    @contextlib.contextmanager
    def loaded(self) -> Iterator[tuple[int, ComputePortion]]:
        self._model.load(self._layout, max(len(it["input_ids"]) for own in self._texts for it in own))
        yield _ROWS_IN_PORTION, self._reward
        self._model.close()

    def results(self, place: int, samples: Sequence[Sample]) -> list[RewardedRow]:
        return [RewardedRow(self._rows[place], **it.scores) for it in samples]

    def resume(self, file: OutputFile) -> None:
        source, adapter = self._model.subject.source, self._model.subject.adapter
        weights = model_fingerprint(source, WeightFiles(source.weight_files(), source.config))
        described = {
            "the reward model": [weights, adapter and adapter_digest(adapter.folder)],
            "--quantization or --dtype": [self._model.precision],
            "the data": [self._rows, self._tokens],
        }
        job = {name: digest_of([it]) for name, it in described.items()}
        file.require_same_job(job)
        lines = (self.lines(file, *it) for it in enumerate(file.done))
        file.resume(job | {"date": self._date}, [file.header(self._columns), *lines])

    def score(self, place: int, samples: list[Sample]) -> list[Sample]:
        return samples

    def lines(self, file: OutputFile, place: int, samples: Sequence[Sample]) -> bytes:
        return b"".join(file.line(it.to_json(), self._columns) for it in self.results(place, samples))

    def log_summary(self, done: Sequence[Sequence[Sample]], file: OutputFile | None) -> None:
        if done:
            mean = statistics.fmean(it.scores["reward"] for [it] in done)
            logger.info(f"The mean reward is {mean:.4f}, over {len(done):,} rows.")

    def _reward(self, places: slice) -> list[list[Sample]]:
        texts = self._texts[places]
        rewards = self._model.score([it for own in texts for it in own])
        if not all(map(math.isfinite, rewards)):
            raise InputError(
                f"{self._model.subject.name} gives a reward that isn't finite.", "Try a wider --dtype."
            )
        each = iter(rewards)
        return [
            [Sample(0, "", True, {it: next(each) for it in _REWARD_COLUMNS[: len(own)]})] for own in texts
        ]

    def _read(self, asked: PromptSettings) -> tuple[list[dict[str, object]], list[list[ModelInputs]]]:
        run = self._tokenizer.run_format or PromptFormat(chat_template=None, date=self._date)
        if asked.chat_template_kwargs and not self._tokenizer.run_format:
            raise InputError(
                "A published reward model reads its template as it is.", "Remove --chat_template_kwargs."
            )
        reading, formats = dataset_settings(asked), with_prompt_flags(source_formats(run), asked)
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

    @functools.cached_property
    def _columns(self) -> list[str]:
        lines = (
            RewardedRow(row, *[0.0] * len(own)).to_json()
            for row, own in zip(self._rows, self._texts, strict=True)
        )
        names = dict.fromkeys(name for line in lines for name in line)
        return sorted(names, key=_REWARD_COLUMNS.__contains__)
