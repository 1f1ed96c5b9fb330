"""What holds a model to its start on a retained set, and measures its drift, in training and in `evaluate`."""

import dataclasses
import io
import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from qlora_dist.checkpoint.adapter import SavedAdapter
from qlora_dist.config.model import ModelSettings
from qlora_dist.data.retained import RetainedSet
from qlora_dist.engine.core import BeforePass, EngineCore
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import InferenceModel
from qlora_dist.engine.teacher import Teacher, TeacherPlan
from qlora_dist.errors import InputError
from qlora_dist.generation.sampling import Request, sample_seeds
from qlora_dist.losses.base import ExampleGroup
from qlora_dist.losses.distill import RetainObjective, TaughtExample
from qlora_dist.memory.planner import DataLengths
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.models.source import ModelSource, open_model
from qlora_dist.rl.distillation import example_with_answer, measure_divergences

logger = logging.getLogger(__name__)

ANSWERS_FILE = "retained_answers.npz"


def initial_model(source: ModelSource, init_adapter: SavedAdapter | None) -> InferenceModel:
    """The model that a run on `source` starts as, with none of the tokens that it adds."""
    given = source.settings
    located = {name: getattr(given, name) for name in ("base_model", "revision", "trust_remote_code")}
    base = open_model(ModelSettings(**located))
    return InferenceModel(base, init_adapter, None, given.quantization, is_trained=False)


def plan_reference(
    reference: InferenceModel, planner: ModelPlanner, meta_model: MetaModel, *, loadable: bool = True
) -> TeacherPlan:
    """How the model that `meta_model` began as is held. For a new adapter, that is the same model with it off."""
    if meta_model.lora_config and not (reference.adapter or meta_model.frozen_values):
        return TeacherPlan(planner, meta_model, {}, has_same_base=True, role="reference")
    return TeacherPlan.of(
        reference, reference.quantization, planner, meta_model, loadable=loadable, role="reference"
    )


def with_reference(
    lengths: DataLengths, plan: TeacherPlan, longest: int, supervised: int, *, on_cpu: bool, is_trained: bool
) -> DataLengths:
    """Adds the reference's sizes, and widens `lengths` to retained rows of `longest` and `supervised` tokens."""
    reference = plan.sizes(max(longest, lengths.longest), on_cpu=on_cpu)
    if not is_trained:
        # Other micro-batches would round otherwise, and a pass with no gradient needs little memory.
        is_free = reference.shares_base and reference.takes_batches
        return lengths if is_free else dataclasses.replace(lengths, teacher=reference)
    return dataclasses.replace(
        lengths,
        longest=max(lengths.longest, longest),
        row=max(lengths.row, longest),
        supervised=lengths.supervised and max(lengths.supervised, supervised),
        teacher=reference,
    )


def tokens_added_since(reference: InferenceModel, tokenizer: PreTrainedTokenizerBase) -> range:
    """The ids of `tokenizer` that the reference lacks."""
    return range(len(reference.tokenizer()), len(tokenizer))


def refuse_unknown_tokens(
    rows: RetainedSet, unknown: Collection[int], tokenizer: PreTrainedTokenizerBase, *, is_apart: bool = False
) -> None:
    """Refuses a reference that has never learned a token that it would read or, loaded apart, have to weigh."""
    if (token := rows.first_token_among(unknown)) is not None:
        raise InputError(
            f"The rows of --retain_dataset have {tokenizer.convert_ids_to_tokens(token)!r}, which the model that the"
            " run starts as has never learned, so what it predicts there is nothing to keep.",
            "If that token is the chat template's, retain plain text; or start from a model that knows the template.",
        )
    if is_apart and unknown:
        raise InputError(
            f"The run adds {tokenizer.convert_ids_to_tokens(min(unknown))!r}, and the reference of --retain_dataset,"
            " which is loaded apart, lacks that token.",
            "Add no tokens (--train_tokens, --chat_template); or train a new adapter, which needs no second model.",
        )


@dataclass(frozen=True)
class Retention:
    """A retained set and its reference, checked before any weight loads."""

    rows: RetainedSet
    plan: TeacherPlan
    stop_token_ids: Sequence[int]

    @classmethod
    def prepare(
        cls,
        rows: RetainedSet,
        reference: InferenceModel,
        planner: ModelPlanner,
        meta_model: MetaModel,
        tokenizer: PreTrainedTokenizerBase,
        stop_token_ids: Sequence[int],
    ) -> "Retention":
        """The `reference` is what the planned model began as. All ranks call this."""
        plan = plan_reference(reference, planner, meta_model)
        added = tokens_added_since(reference, tokenizer)
        refuse_unknown_tokens(rows, added, tokenizer, is_apart=plan.shared is None)
        return cls(rows, plan, [it for it in stop_token_ids if it not in added])

    def lengths(self, lengths: DataLengths | None, *, on_cpu: bool, is_trained: bool = True) -> DataLengths:
        """As `with_reference` gives them. `lengths` are those of any other data."""
        longest, supervised = int(self.rows.lengths.max()), int(self.rows.answer_lengths.max())
        lengths = lengths or DataLengths(longest, longest, supervised=supervised)
        return with_reference(lengths, self.plan, longest, supervised, on_cpu=on_cpu, is_trained=is_trained)

    @property
    def longest_decoded(self) -> int:
        """The longest sequence that the model's own engine decodes for the reference. 0 if there is none."""
        return 0 if self.plan.shared is None else self.rows.longest_written

    def open_weights(self) -> None:
        """All ranks call this."""
        if self.plan.shared is None:
            self.plan.open_weights()

    def load(
        self, engine: EngineCore, checkpoint: Path | None = None, between_units: BeforePass = lambda: None
    ) -> "RetainedReference":
        """Loads the reference beside the engine's model, with the answers that a `checkpoint` has."""
        longest = self.rows.longest_written
        teacher = self.plan.load(engine, between_units, (self.stop_token_ids, longest) if longest else None)
        return RetainedReference(self.rows, engine, teacher, _read_answers(checkpoint))


@dataclass
class RetainedReference:
    """The loaded reference, with the answers that it has written so far. All ranks call each method together."""

    rows: RetainedSet
    engine: EngineCore
    teacher: Teacher
    answers: dict[int, np.ndarray]
    """By the place of the prompt."""

    def objective(self, weight: float = 1.0) -> RetainObjective:
        return RetainObjective(self.teacher.logits, weight=weight)

    def unanswered(self, places: Iterable[int]) -> list[int]:
        return [it for it in places if self.rows.new_tokens[it] and it not in self.answers]

    def write_answers(self, places: Iterable[int], before_pass: BeforePass) -> None:
        """Samples those that are lacking. A prompt alone seeds its answer, so no layout, order or --seed matters."""
        requests = {}
        for place in dict.fromkeys(self.unanswered(places)):
            prompt = self.rows.store[place].input_ids.tolist()
            [seed] = sample_seeds(0, [prompt])
            requests[place] = Request(prompt, int(self.rows.new_tokens[place]), temperature=1.0, seed=seed)
        if requests:
            logger.info(f"The reference answers {len(requests):,} retained prompt(s).")
            self.teacher.sample(list(requests.values()), before_pass)
            self.answers |= {place: np.array(it.token_ids, np.int32) for place, it in requests.items()}

    def groups(self, places: Sequence[int], before_pass: BeforePass) -> list[ExampleGroup]:
        """The examples at these places, each with its answer."""
        self.write_answers(places, before_pass)
        groups: list[ExampleGroup] = []
        for place in places:
            example = self.rows.store[place]
            if place in self.answers:
                example = example_with_answer(example.input_ids, self.answers[place].tolist())
            groups.append(TaughtExample((place,), (example,), example))
        return groups

    def drift(self, places: Sequence[int], before_pass: BeforePass = lambda: None) -> float:
        """The mean KL(reference || model) over the answers' tokens, in exact arithmetic."""

        def answered(rows: range) -> list[ExampleGroup]:
            return self.groups([places[it] for it in rows], before_pass)

        sums, tokens = measure_divergences(self.engine, self.objective(), len(places), answered, before_pass)
        self.teacher.drop_head()  # A run that only measures has planned no room for it.
        return float(sums.sum() / tokens.sum())

    def checkpoint_files(self) -> dict[str, bytes]:
        """Sampled again, in other batches, an answer might round to another token."""
        if not self.answers:
            return {}
        buffer = io.BytesIO()
        answers = list(self.answers.values())
        ends = np.cumsum(list(map(len, answers)))
        np.savez(buffer, places=list(self.answers), ends=ends, tokens=np.concatenate(answers))
        return {ANSWERS_FILE: buffer.getvalue()}

    def close(self) -> None:
        self.teacher.close()


def _read_answers(checkpoint: Path | None) -> dict[int, np.ndarray]:
    if not (checkpoint and (path := checkpoint / ANSWERS_FILE).exists()):
        return {}
    with np.load(path, allow_pickle=False) as stored:
        answers = np.split(stored["tokens"], stored["ends"][:-1])
        return dict(zip(stored["places"].tolist(), answers, strict=True))
