"""What turns a data set's prompts into examples with a teacher, in training and in `evaluate`."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from qlora_dist.checkpoint.folder import adapter_digest
from qlora_dist.checkpoint.format import ADAPTER_CONFIG_FILE
from qlora_dist.checkpoint.resume import initial_adapter_digest
from qlora_dist.config.flags import is_url
from qlora_dist.config.settings import Settings
from qlora_dist.data.cache import IGNORE_LABEL, Example, TokenizedDataset
from qlora_dist.data.prepare import PreparedData
from qlora_dist.engine.core import BeforePass, EngineCore, derive_seed
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import InferenceModel, open_inference_model
from qlora_dist.engine.teacher import Teacher, TeacherPlan
from qlora_dist.errors import InputError
from qlora_dist.eval.eval_set import EvalSet
from qlora_dist.generation.sampling import Request
from qlora_dist.kernels.divergence import Divergence
from qlora_dist.losses.base import ExampleGroup
from qlora_dist.losses.distill import DistillObjective, TaughtExample
from qlora_dist.memory.planner import DataLengths
from qlora_dist.models.load import model_fingerprint
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.models.weight_files import WeightFiles
from qlora_dist.rl.teacher_prompts import TeacherPrompts, require_same_tokens
from qlora_dist.runtime.files import file_digest

logger = logging.getLogger(__name__)

# Held-out rows that are answered and compared at once.
_EVALUATED_TOGETHER = 4096


def open_teacher(settings: Settings, tokenizer: PreTrainedTokenizerBase) -> InferenceModel:
    """Finds the teacher, and refuses one that can't teach a student with `tokenizer`."""
    teacher = find_teacher(settings)
    require_same_tokens(tokenizer, teacher.tokenizer(), settings.distill.teacher)
    return teacher


def find_teacher(settings: Settings) -> InferenceModel:
    """Finds the model that --teacher_model names, by its config alone."""
    name = settings.distill.teacher
    try:
        teacher = _open_model_or_adapter(name, settings)
    except InputError as error:
        fix = error.fix.replace("--base_model", "--teacher_model").replace("--revision", "--teacher_revision")
        raise InputError(f"--teacher_model {name}: {error.cause}", fix) from None
    teacher.refuse_reward_model("--teacher_model")
    return teacher


def with_teacher(
    lengths: DataLengths, settings: Settings, plan: TeacherPlan, extra_tokens: int, *, on_cpu: bool
) -> DataLengths:
    """Adds the teacher's sizes, for the divergence that --beta names."""
    sizes = plan.sizes(lengths.longest, extra_tokens, on_cpu=on_cpu)
    sizes = dataclasses.replace(sizes, has_mixture=settings.objective.beta not in (0, 1))
    return dataclasses.replace(lengths, teacher=sizes)


def _open_model_or_adapter(name: str, settings: Settings) -> InferenceModel:
    revision, student = settings.distill.teacher_revision, settings.model
    folder = Path(name).expanduser()
    if not (is_url(name) or any((folder / it).is_file() for it in (ADAPTER_CONFIG_FILE, "sweep.json"))):
        return open_inference_model(None, name, revision, student.trust_remote_code)
    try:
        return open_inference_model(name, None, revision, student.trust_remote_code)
    except InputError as error:
        # A run knows its base by its fingerprint, so the student's may stand in for one that has moved.
        on_students = open_inference_model(
            name, student.base_model, student.revision, student.trust_remote_code
        )
        source, run = on_students.source, on_students.adapter and on_students.adapter.record
        if run and run.model_fingerprint == model_fingerprint(
            source, WeightFiles(source.weight_files(), source.config)
        ):
            return on_students
        raise InputError(
            f"Its base can't be opened. {error.cause}",
            "Put that back, or merge the adapter with `qlora-dist merge`, which takes the base's new place.",
        ) from None


class Answer(NamedTuple):
    """An answer to learn on, the student's own or the data's."""

    example: TaughtExample
    prompt: list[int]
    token_ids: list[int]
    is_sampled: bool
    stopped: bool


@dataclass(frozen=True)
class Distillation:
    """A teacher, and the prompts in both models' templates, checked before any weight loads."""

    settings: Settings
    data: PreparedData
    model: InferenceModel
    plan: TeacherPlan
    prompts: TeacherPrompts
    trains: bool

    @classmethod
    def prepare(
        cls,
        settings: Settings,
        teacher: InferenceModel,
        data: PreparedData,
        student: ModelPlanner,
        student_model: MetaModel,
        *,
        loadable: bool = True,
    ) -> "Distillation":
        """All ranks call this. `loadable` is as for `ModelPlanner.build`."""
        if data.image_store:
            raise InputError(
                "The data has images, and distill gives a teacher text alone.",
                "Let the teacher write the answers with `qlora-dist generate --dataset`, and train on those with sft.",
            )
        with student.ranks.local_main_first():
            prompts = TeacherPrompts.prepare(teacher, settings.data, data)
        quantization = settings.distill.teacher_quantization or teacher.quantization
        plan = TeacherPlan.of(teacher, quantization, student, student_model, loadable=loadable)
        return cls(settings, data, teacher, plan, prompts, trains=bool(student.trained))

    def __post_init__(self) -> None:
        self._check_teachers_context()
        if self.trains:
            self._refuse_own_copy()

    def open_weights(self) -> str:
        """Downloads the teacher. Returns the fingerprint of its weights and its prompts. All ranks call this."""
        parts = [self.plan.open_weights(), self.quantization, self.prompts.fingerprint]
        if adapter := self.model.adapter:
            parts += [str(adapter_digest(adapter.folder)), file_digest(adapter.folder / ADAPTER_CONFIG_FILE)]
        return " ".join(self.plan.planner.ranks.broadcast(parts))

    @property
    def teacher_path(self) -> str:
        """--teacher_model, as it is found from any working folder."""
        path = Path(name := self.settings.distill.teacher).expanduser()
        return str(path.absolute()) if path.is_dir() else name

    @property
    def quantization(self) -> str:
        return self.plan.planner.source.settings.quantization

    def lengths(self, stores: Sequence[TokenizedDataset | None], *, on_cpu: bool) -> DataLengths:
        """Those of the prompts of `stores` with their answers, and the teacher's sizes."""
        settings, present = self.settings, [it for it in stores if it is not None]
        lengths = DataLengths.of(present).with_answers(settings, self.data.max_length, present)
        return with_teacher(lengths, settings, self.plan, self.prompts.extra_tokens(present), on_cpu=on_cpu)

    def load_teacher(
        self, engine: EngineCore, eval_set: EvalSet | None, between_units: BeforePass = lambda: None
    ) -> Teacher:
        """Loads it beside the student, ready to answer the prompts of any `eval_set`."""
        if not eval_set:
            return self.plan.load(engine, between_units)
        assert engine.plan.lengths.teacher
        longest = eval_set.max_sequence_length + engine.plan.lengths.teacher.extra_tokens
        return self.plan.load(engine, between_units, (self.prompts.own.prompt_format.stop_token_ids, longest))

    def objective(self, teacher: Teacher) -> DistillObjective:
        settings = self.settings
        assert settings.objective.beta is not None
        return DistillObjective(
            teacher.logits,
            Divergence(settings.objective.beta),
            settings.grpo.temperature,
            self.prompts.end_tokens,
        )

    def answer(
        self,
        engine: EngineCore,
        store: TokenizedDataset,
        indices: Sequence[int],
        batch: Sequence[int],
        before_pass: BeforePass,
    ) -> list[Answer]:
        """Answers each prompt. Who does, and how, follows from the seed, the numbers of `batch` and a row's place."""
        settings, sampling = self.settings, self.settings.grpo
        seed = derive_seed(settings.optimizer.seed, *batch)
        is_sampled = np.random.default_rng(seed).random(len(indices)) < settings.distill.lmbda
        prompts = [store[index].input_ids.tolist() for index in indices]
        requests = {
            place: Request(
                prompts[place],
                min(sampling.max_completion_length, self.data.max_length - len(prompts[place])),
                sampling.temperature,
                sampling.top_p,
                derive_seed(seed, place),
            )
            for place in np.flatnonzero(is_sampled).tolist()
        }
        engine.sample(list(requests.values()), before_pass)
        answers = []
        for place, (index, record) in enumerate(zip(indices, store.prompt_records(indices), strict=True)):
            request = requests.get(place)
            tokens = self._known_to_teacher(request.token_ids) if request else list(record.answer_ids)
            own, theirs = (
                example_with_answer(it, tokens) for it in (prompts[place], self.prompts.ids(store, index))
            )
            stopped = not request or (request.finish_reason == "stop" and tokens == request.token_ids)
            answers.append(
                Answer(
                    TaughtExample((place,), (own,), theirs), prompts[place], tokens, bool(request), stopped
                )
            )
        return answers

    def held_out_losses(
        self,
        engine: EngineCore,
        teacher: Teacher,
        store: TokenizedDataset,
        before_pass: BeforePass,
        source_losses: Mapping[int, str],
    ) -> dict[str, float]:
        """The training loss, with all of `store` as one update, and that of each source that is named.

        Each evaluation draws the same random numbers.
        """

        def answered(indices: range) -> list[TaughtExample]:
            return [it.example for it in self.answer(engine, store, indices, (1, indices.start), before_pass)]

        sums, tokens = measure_divergences(engine, self.objective(teacher), len(store), answered, before_pass)
        parts = {name: store.origins["source"] == number for number, name in source_losses.items()}
        return {"loss": float(sums.sum() / tokens.sum())} | {
            name: float(sums[own].sum() / tokens[own].sum()) for name, own in parts.items()
        }

    def teacher_eval_set(self, store: TokenizedDataset, eval_set: EvalSet) -> EvalSet:
        """The student's `eval_set` of `store`, in the teacher's template."""
        questions = [
            dataclasses.replace(it, prompt=self.prompts.ids(store, index).tolist())
            for index, it in enumerate(eval_set.questions)
        ]
        return dataclasses.replace(eval_set, questions=questions)

    def _known_to_teacher(self, tokens: list[int]) -> list[int]:
        """Ends an answer at an id that only pads the student's vocabulary. Its last token is never read."""
        size = self.plan.meta_model.vocab_size
        return next((tokens[: place + 1] for place, token in enumerate(tokens) if token >= size), tokens)

    def _refuse_own_copy(self) -> None:
        """The divergence would be 0 from the start, and the run would learn nothing."""
        train, own = self.data.train, self.model.adapter
        initial = initial_adapter_digest(self.settings.adapter.init_adapter)
        has_same_adapter = (
            initial == adapter_digest(own.folder) if own else not self.settings.adapter.init_adapter
        )
        has_same_prompts = (
            np.array_equal(self.prompts.ids(train, it), train[it].input_ids) for it in range(len(train))
        )
        if self.plan.has_same_base and has_same_adapter and all(has_same_prompts):
            raise InputError(
                "The teacher is the student as it starts, so there is nothing to learn from it.",
                "Give a larger or a fine-tuned model. To win back what quantisation cost, add"
                " --teacher_quantization none.",
            )

    def _check_teachers_context(self) -> None:
        longest, context = max(self._longest_for_teacher()), self.model.source.context_length
        if context and longest > context:
            extra = max(int((self.prompts.lengths(it) - it.lengths).max()) for it in self.prompts.places)
            raise InputError(
                f"In the teacher's template a prompt and its answer may have {longest:,} tokens,"
                f" and its context is {context:,}.",
                f"Give --max_length {context - extra} or less, which drops longer prompts and ends answers there.",
            )

    def _longest_for_teacher(self) -> Iterator[int]:
        for store in self.prompts.places:
            room = np.minimum(self.settings.grpo.max_completion_length, self.data.max_length - store.lengths)
            answers = np.maximum(room * (self.settings.distill.lmbda > 0), store.answer_lengths)
            yield int((self.prompts.lengths(store) + answers).max()) - 1


def measure_divergences(
    engine: EngineCore,
    objective: DistillObjective,
    count: int,
    answered: Callable[[range], Sequence[ExampleGroup]],
    before_pass: BeforePass,
) -> tuple[np.ndarray, np.ndarray]:
    """Each of `count` rows' summed divergence, in exact arithmetic, and its tokens. `answered` gives some rows."""
    sums, tokens = np.zeros((2, count))
    for start in range(0, count, _EVALUATED_TOGETHER):
        rows = range(start, min(start + _EVALUATED_TOGETHER, count))
        groups = answered(rows)
        with engine.model.base_matmul.exact():
            found = engine.log_probs(groups, before_pass, objective.temperature, objective.head_function)
        sums[rows] = [-it.double().sum().item() for it in found]
        tokens[rows] = list(map(len, found))
    return sums, tokens


def example_with_answer(prompt: Sequence[int] | np.ndarray, answer: Sequence[int]) -> Example:
    """The answer alone is supervised. Its last token is predicted, and never read."""
    labels = np.array([*[IGNORE_LABEL] * len(prompt), *answer], np.int64)
    return Example(np.array([*prompt, *answer[:-1]], np.int64), labels)
