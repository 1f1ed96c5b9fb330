"""Runs `generate`. A language model completes each prompt or picks among its choices, and metrics score that."""

import contextlib
import datetime
import functools
import itertools
import logging
import math
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from qlora_dist.checkpoint.folder import adapter_digest
from qlora_dist.checkpoint.format import ADAPTER_CONFIG_FILE
from qlora_dist.config.commands import DecodingSettings, GenerateModelSettings, OutputSettings, PromptSettings
from qlora_dist.config.functions import PYTHON_CALLABLE_MARKER
from qlora_dist.config.settings import Settings, read_json_schema
from qlora_dist.data.generated_rows import names_for_carried_columns
from qlora_dist.distributed.ranks import Ranks, init_distributed_ranks
from qlora_dist.engine.choices import choice_probabilities, lengths_for_choices, warn_if_prompts_are_repeated
from qlora_dist.engine.core import EngineCore
from qlora_dist.engine.inference import layout_settings, plan_completions
from qlora_dist.engine.load import load_engine
from qlora_dist.engine.plan import EnginePlan, plan_inference
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import InferenceModel, open_inference_model
from qlora_dist.errors import ExplainedError, InputError
from qlora_dist.eval.classification import describe_non_labels
from qlora_dist.eval.eval_set import merge_output_columns
from qlora_dist.eval.metrics import EvalPrompt, Metric, MetricFunction, load_metrics, strip_reasoning_blocks
from qlora_dist.eval.user_code import FunctionLoader
from qlora_dist.generation.decode import completion_text
from qlora_dist.generation.json_schema import JsonSchemaConstraint
from qlora_dist.generation.sampling import Request, sample_seeds
from qlora_dist.memory.planner import DataLengths
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.runtime.files import file_digest
from qlora_dist.tools.generate.job import ComputePortion, on_first_rank, run_job
from qlora_dist.tools.generate.output import OutputFile, Sample, digest_of, open_output_file
from qlora_dist.tools.generate.prompts import PromptSet, choices_to_answer_with
from qlora_dist.tools.generate.rewards import RewardedRow, RewardJob, refuse_flags_of_completions

logger = logging.getLogger(__name__)

# A portion fills each rank's batch this often, since the batch runs empty at its end.
_BATCHES_IN_PORTION = 8
_MICRO_BATCHES_OF_CHOICES_IN_PORTION = 16
_LONGEST_LABEL = 200


@dataclass(frozen=True)
class GeneratedAnswer:
    """One result of `generate`."""

    prompt: str
    """As the model saw it."""
    answer: str
    stopped: bool
    """Whether the model ended its turn, and wasn't cut off."""
    row: dict[str, object]
    """The columns of its row in --dataset."""
    sample: int | None = None
    """Its number from 0, if the prompt has several."""
    scores: dict[str, float] = field(default_factory=dict)
    probabilities: dict[str, float] | None = None
    """With --choices, that of each. They add up to 1, and `answer` has the highest."""

    def to_json(self) -> dict[str, object]:
        ours: dict[str, object] = {"prompt": self.prompt, "answer": self.answer, "stopped": self.stopped}
        ours |= {} if self.sample is None else {"sample": self.sample}
        if self.probabilities:
            ours |= {"confidence": self.probabilities[self.answer], "probabilities": self.probabilities}
        return merge_output_columns(self.row, ours | ({"scores": self.scores} if self.scores else {}))


def run_generation(
    model: GenerateModelSettings,
    asked: PromptSettings,
    wanted: DecodingSettings,
    output: OutputSettings,
    functions: Mapping[str, MetricFunction] | None = None,
    goes_on: Callable[[], bool] = lambda: True,
) -> Iterator[GeneratedAnswer | RewardedRow]:
    """Yields the kept completions in the prompts' order, on every rank, until `goes_on` is false on any.

    Those that an earlier start wrote to --output come first.
    """
    layout = layout_settings(strategy=model.strategy)
    schema = read_json_schema(wanted.json_schema)
    metrics = load_metrics(output.metrics, FunctionLoader(functions or {}))
    with contextlib.ExitStack() as stack:
        ranks = stack.enter_context(
            init_distributed_ranks(
                hang_minutes=layout.parallel.hang_minutes, needs_group=layout.parallel.offload
            )
        )
        file: OutputFile | None = None

        def open_file() -> str:
            nonlocal file
            file = stack.enter_context(open_output_file(output.output)) if output.output else None
            return str((file and file.job.get("date")) or datetime.date.today())

        date = on_first_rank(ranks, open_file)
        with ranks.local_main_first():
            subject = open_inference_model(
                model.adapter, model.base_model, model.revision, model.trust_remote_code
            )
        if subject.is_reward_model:
            refuse_flags_of_completions(subject, asked, wanted, output)
            yield from run_job(RewardJob(subject, model, asked, layout, ranks, date), file, ranks, goes_on)
            return
        choices = choices_to_answer_with(subject, wanted)
        planner = ModelPlanner.for_inference(subject, ranks, model.quantization, model.dtype)
        meta_model = planner.build()
        with ranks.local_main_first():
            prompts = PromptSet(subject, asked, date, choices)
        if len(set(ranks.gather(hash(tuple(tuple(it.ids) for it in prompts.prompts))))) > 1:
            raise InputError("The ranks see different prompts.", "Give every node the same files.")
        constraint = None
        if schema is not None:
            constraint = JsonSchemaConstraint(
                schema, prompts.tokenizer, prompts.stop_token_ids, meta_model.vocab_size
            )
        expected = _expected_answers(prompts, metrics, ranks)
        plan = _plan_engine(layout, planner, meta_model, prompts, wanted)
        described = _describe_job(subject, plan, prompts, wanted, output, schema) if output.output else {}
        job = _AnswerJob(
            plan, prompts, wanted, constraint, output, metrics, expected, described | {"date": date}
        )
        yield from run_job(job, file, ranks, goes_on)


def _expected_answers(prompts: PromptSet, metrics: list[Metric], ranks: Ranks) -> list[EvalPrompt]:
    """What the samples are scored against. Only rank 0 scores, and so gets them, but all ranks get its refusal."""
    found: list[EvalPrompt] = []
    on_first_rank(ranks, lambda: found.extend(prompts.eval_prompts(metrics) if metrics else []))
    return found


def _plan_engine(
    layout: Settings,
    planner: ModelPlanner,
    meta_model: MetaModel,
    prompts: PromptSet,
    wanted: DecodingSettings,
) -> EnginePlan:
    longest = max(len(it.ids) for it in prompts.prompts)
    if not prompts.choices:
        return plan_completions(
            layout,
            planner,
            meta_model,
            prompts.stop_token_ids,
            prompt_tokens=longest,
            new_tokens=wanted.max_new_tokens,
            batch_size=min(len(prompts.prompts) * wanted.num_samples, wanted.batch_size or sys.maxsize),
            images=prompts.images,
        )
    lengths = lengths_for_choices(DataLengths(longest, longest), prompts.choice_prompts)
    layout = layout.replace(per_device_batch_size=wanted.batch_size)
    plan = plan_inference(layout, planner, meta_model, lengths, prompts.images)
    warn_if_prompts_are_repeated(plan, prompts.choice_prompts)
    return plan


def _describe_job(
    subject: InferenceModel,
    plan: EnginePlan,
    prompts: PromptSet,
    wanted: DecodingSettings,
    output: OutputSettings,
    schema: Mapping[str, object] | None,
) -> dict[str, object]:
    """All that the completions depend on: flags by their values, and the rest by digests. All ranks call this."""
    model: list[object] = [plan.base_fingerprint, prompts.stop_token_ids]
    if subject.adapter:
        folder = subject.adapter.folder
        model += [adapter_digest(folder), file_digest(folder / ADAPTER_CONFIG_FILE)]
    sampling = ("max_new_tokens", "temperature", "top_p", "seed", "num_samples")
    return {f"--{name}": getattr(wanted, name) for name in sampling} | {
        "--quantization": plan.source.settings.quantization,
        "--dtype": plan.source.settings.dtype,
        "--max_image_pixels": prompts.max_image_pixels,
        "--eval_metric": list(output.metrics),
        "--keep": output.keep,
        "--min_score": output.min_score,
        "the model": digest_of(model),
        "the JSON schema": digest_of([schema]),
        "the text of the prompts": digest_of(it.ids for it in prompts.prompts),
    }


@dataclass
class _AnswerJob:
    """The `Job` of a language model."""

    plan: EnginePlan
    prompts: PromptSet
    wanted: DecodingSettings
    constraint: JsonSchemaConstraint | None
    output: OutputSettings
    metrics: list[Metric]
    expected: list[EvalPrompt]
    description: dict[str, object]

    def __post_init__(self) -> None:
        self.count, self.unit = len(self.prompts.prompts), "prompts"

    @contextlib.contextmanager
    def loaded(self) -> Iterator[tuple[int, ComputePortion]]:
        plan, count = self.plan, self.wanted.num_samples
        engine = load_engine(plan)
        if plan.decoding:
            seeds = sample_seeds(
                self.wanted.seed, (it.ids for it in self.prompts.prompts for _ in range(count))
            )
            size = math.ceil(_BATCHES_IN_PORTION * plan.decoding.limit.rows / count)
            yield size, functools.partial(self._complete, engine, seeds)
        else:
            rows = plan.step.limit.tokens * self.count // sum(it.tokens for it in self.prompts.choice_prompts)
            yield _MICRO_BATCHES_OF_CHOICES_IN_PORTION * max(1, rows), functools.partial(self._choose, engine)
        engine.close()

    def results(self, place: int, samples: Sequence[Sample]) -> list[GeneratedAnswer]:
        prompt, is_numbered = self.prompts.prompts[place], self.wanted.num_samples > 1
        text = self.prompts.text(prompt)
        return [
            GeneratedAnswer(
                text,
                it.answer,
                it.stopped,
                prompt.row,
                it.number if is_numbered else None,
                it.scores,
                it.probabilities,
            )
            for it in self._keep(samples)
        ]

    def resume(self, file: OutputFile) -> None:
        (rows, columns), choices = self._table, self.prompts.choice_prompts
        job = self.description | {
            "the data": digest_of(rows),
            "the set of choices": digest_of(it.names for it in choices) if choices else None,
        }
        file.require_same_job(job)
        # A function may have been repaired since. That is the same job if it gives the scores that it gave.
        sources = [it.rpartition(":")[0] for it in self.output.metrics.values() if ":" in it]
        digests = [file_digest(Path(it).expanduser()) for it in sources if it != PYTHON_CALLABLE_MARKER]
        if len(digests) < len(sources) or file.job.get("functions") != digests:
            is_same = all(self.score(place, it) == it for place, it in enumerate(file.done))
            file.refuse_other_job([] if is_same else ["--eval_metric now scores its samples otherwise"])
        lines = (self.lines(file, *it) for it in enumerate(file.done))
        file.resume(job | {"functions": digests}, itertools.chain([file.header(columns)], lines))

    def score(self, place: int, samples: list[Sample]) -> list[Sample]:
        if not self.metrics:
            return samples
        prompt, scored = self.expected[place], []
        for sample in samples:
            self.plan.planner.ranks.watchdog.tick()
            text = prompt.without_closing(sample.answer)
            scores = {it.name: it.score(text, prompt, is_cut_off=not sample.stopped) for it in self.metrics}
            scored.append(sample._replace(scores=scores))
        return scored

    def lines(self, file: OutputFile, place: int, samples: Sequence[Sample]) -> bytes:
        rows, columns = self._table
        lines = []
        for sample in self._keep(samples):
            row = rows[place] | {"sample": sample.number, "answer": sample.answer, "stopped": sample.stopped}
            if probabilities := sample.probabilities:
                row |= {"confidence": probabilities[sample.answer], "probabilities": probabilities}
            if file.is_csv:
                row |= {f"probabilities.{name}": it for name, it in (probabilities or {}).items()}
                row |= {f"scores.{name}": it for name, it in sample.scores.items()}
            elif sample.scores:
                row["scores"] = sample.scores
            lines.append(file.line(row, columns))
        return b"".join(lines)

    def log_summary(self, done: Sequence[Sequence[Sample]], file: OutputFile | None) -> None:
        every = [it for samples in done for it in samples]
        kept = [it for samples in done for it in self._keep(samples)]
        answers = [strip_reasoning_blocks(it.answer)[:_LONGEST_LABEL] for it in every]
        if (labels := self.prompts.learned_labels) and (strays := describe_non_labels(answers, labels)):
            logger.warning(strays)
        if cut_off := sum(not it.stopped for it in every):
            logger.warning(
                f"{cut_off} completion(s) reached --max_new_tokens or the context's end before a stop token."
            )
        for name in self.output.metrics if every else ():
            line = (
                f"{name}: {statistics.fmean(it.scores[name] for it in every):.4f} over {len(every):,} samples"
            )
            if 0 < len(kept) < len(every):
                line += f", and {statistics.fmean(it.scores[name] for it in kept):.4f} over the {len(kept):,} kept"
            logger.info(f"{line}.")
        if every and not kept:
            logger.warning("No sample reached --min_score.")
        if file:
            logger.info(f"{file.path} has {len(kept):,} rows.")

    def _complete(self, engine: EngineCore, seeds: list[int], places: slice) -> list[list[Sample]]:
        wanted, count = self.wanted, self.wanted.num_samples
        ids = [it.ids for it in self.prompts.prompts[places] for _ in range(count)]
        requests = [
            Request(
                prompt,
                wanted.max_new_tokens,
                wanted.temperature,
                wanted.top_p,
                seed,
                self.constraint.new_logits_processor(prompt) if self.constraint else None,
            )
            for prompt, seed in zip(ids, seeds[places.start * count : places.stop * count], strict=True)
        ]
        engine.sample(requests)
        samples = [
            Sample(place % count, completion_text(self.prompts.tokenizer, it), it.finish_reason == "stop", {})
            for place, it in enumerate(requests)
        ]
        return [samples[place : place + count] for place in range(0, len(samples), count)]

    def _choose(self, engine: EngineCore, places: slice) -> list[list[Sample]]:
        prompts = self.prompts.choice_prompts[places]
        found = choice_probabilities(engine, prompts, engine.ranks.watchdog.tick)
        if not all(np.isfinite(it).all() for it in found):
            raise ExplainedError(
                "The model's probabilities aren't finite.", "Try a wider --dtype, or an earlier checkpoint."
            )
        return [
            [Sample(0, it.names[int(own.argmax())], True, {}, dict(zip(it.names, own.tolist(), strict=True)))]
            for it, own in zip(prompts, found, strict=True)
        ]

    def _keep(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        """Those of a prompt's samples that --min_score and --keep leave. Further metrics break a tie."""
        if (least := self.output.min_score) is not None:
            samples = [it for it in samples if it.scores[self.metrics[0].name] >= least]
        if self.output.keep == "best" and samples:
            return [max(samples, key=lambda it: (it.stopped, *it.scores.values()))]
        return samples

    @functools.cached_property
    def _table(self) -> tuple[list[dict[str, object]], list[str]]:
        """Each prompt's start of a training row, with the input's columns first; and all of the file's columns."""
        given, choices = [it.row for it in self.prompts.prompts], self.prompts.choices
        pairs = list(zip(given, self.prompts.training_prompts(), strict=True))
        # A column that is the whole prompt is written once, and under its own name.
        whole = next(
            (it for it in ("prompt", "question") if all(a.get(it) == b["prompt"] for a, b in pairs)), None
        )
        ours = ["sample", "answer", "stopped", *(f"scores.{name}" for name in self.output.metrics)]
        if choices:  # It has no labels if each row has its own.
            ours += ["confidence", *([f"probabilities.{it}" for it in choices.labels] or ["probabilities"])]
        nested = ["scores", *["probabilities"] * bool(choices and choices.labels)]
        names = names_for_carried_columns(given, [*ours, *nested]) | ({whole: whole} if whole else {})
        rows = [
            {names[name]: it for name, it in row.items()}
            | {name: it for name, it in prompt.items() if not (whole and name == "prompt")}
            for row, prompt in pairs
        ]
        return rows, [*dict.fromkeys(name for row in rows for name in row), *ours]
