"""`generate`: completions of prompts, in the run's own chat template and up to its own stop tokens."""

import contextlib
import datetime
import functools
import itertools
import json
import logging
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, cast

import xxhash

from qlora_dist.checkpoint.folder import adapter_digest
from qlora_dist.checkpoint.format import ADAPTER_CONFIG_FILE
from qlora_dist.config.commands import DecodingSettings, GenerateModelSettings, OutputSettings, PromptSettings
from qlora_dist.config.functions import PYTHON_CALLABLE_MARKER
from qlora_dist.config.parser import settings_from_keywords
from qlora_dist.config.settings import read_json_schema
from qlora_dist.data.render.choices import Choices
from qlora_dist.distributed.ranks import Ranks, init_distributed_ranks
from qlora_dist.engine.choices import lengths_for_choices, warn_if_prompts_are_repeated
from qlora_dist.engine.load import load_engine
from qlora_dist.engine.plan import EnginePlan, plan_inference
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import InferenceModel, open_inference_model
from qlora_dist.errors import InputError
from qlora_dist.eval.classification import describe_non_labels
from qlora_dist.eval.eval_set import merge_output_columns
from qlora_dist.eval.metrics import Metric, MetricFunction, load_metrics, strip_reasoning_blocks
from qlora_dist.eval.user_code import FunctionLoader
from qlora_dist.generation.decode import completion_text
from qlora_dist.generation.json_schema import JsonSchemaConstraint
from qlora_dist.generation.sampling import Request, sample_seeds
from qlora_dist.memory.planner import DataLengths
from qlora_dist.runtime.files import file_digest
from qlora_dist.tools.generate_choices import ChoiceJob, choices_to_answer_with
from qlora_dist.tools.generate_output import OutputFile, OutputFormat, Sample, open_output_file
from qlora_dist.tools.generate_prompts import PromptSet
from qlora_dist.tools.generate_rewards import RewardedRow, RewardJob, refuse_flags_of_completions

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A portion fills each rank's batch this often, since the batch runs empty at its end. A kill loses one portion.
_BATCHES_IN_PORTION = 8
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
    # Only the layout counts: that of the flag, or else the launcher's.
    layout = settings_from_keywords({"base_model": "-", "dataset": "-", "strategy": model.strategy}).settings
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

        date = _on_first_rank(ranks, open_file)
        with ranks.local_main_first():
            subject = open_inference_model(
                model.adapter, model.base_model, model.revision, model.trust_remote_code
            )
        if subject.is_reward_model:
            refuse_flags_of_completions(subject, asked, wanted, output)
            scoring = RewardJob(subject, model, asked, ranks, date)
            yield from scoring.run(layout, file, functools.partial(_on_first_rank, ranks), goes_on)
            return
        choices = choices_to_answer_with(subject, wanted)
        planner = ModelPlanner.for_inference(
            subject, ranks, model.quantization or subject.quantization, model.dtype
        )
        meta_model = planner.build()
        with ranks.local_main_first():
            prompts = PromptSet(subject, asked, date, choices.column if choices else None)
        choosing = ChoiceJob.of(choices, prompts, subject) if choices else None
        ids = [it.ids for it in prompts.prompts]
        if len(set(ranks.gather(hash(tuple(map(tuple, ids)))))) > 1:
            raise InputError("The ranks see different prompts.", "Give every node the same files.")
        constraint = None
        if schema is not None:
            constraint = JsonSchemaConstraint(
                schema, prompts.tokenizer, prompts.stop_token_ids, meta_model.vocab_size
            )
        results = _Results(prompts, metrics, output, ranks, choosing)
        _on_first_rank(ranks, results.check_metrics)

        longest = max(map(len, ids))
        if choosing:
            lengths = lengths_for_choices(DataLengths(longest, longest), choosing.prompts)
            layout = layout.replace(per_device_batch_size=wanted.batch_size)
            plan = plan_inference(layout, planner, meta_model, lengths, prompts.images)
            warn_if_prompts_are_repeated(plan, choosing.prompts)
        else:
            # Nearly all passes take one token of each row.
            plan = plan_inference(
                layout, planner, meta_model, DataLengths(longest, longest, mean=1), prompts.images
            )
            plan.plan_decoding(prompts.stop_token_ids, longest + wanted.max_new_tokens)
            assert plan.decoding
            most = min(len(ids) * wanted.num_samples, wanted.batch_size or sys.maxsize)
            plan.decoding = plan.decoding.with_at_most(most)

        done: list[list[Sample]] = []
        if output.output:
            job = _describe_job(subject, plan, prompts, wanted, output, schema) | {"date": date}
            done = _on_first_rank(ranks, lambda: results.resume(cast(OutputFile, file), job))
        portions = (
            choosing.portions(plan, len(done), goes_on)
            if choosing
            else _sample_portions(plan, prompts, wanted, constraint, len(done), goes_on)
        )
        added = (_on_first_rank(ranks, functools.partial(results.add, it)) for it in portions)
        for place, samples in enumerate(itertools.chain(done, itertools.chain.from_iterable(added))):
            prompt = prompts.prompts[place]
            text = prompts.text(prompt)
            for it in results.keep(samples):
                number = it.number if wanted.num_samples > 1 else None
                yield GeneratedAnswer(
                    text, it.answer, it.stopped, prompt.row, number, it.scores, it.probabilities
                )
        results.log_summary(subject.known_choices)


def _on_first_rank(ranks: Ranks, work: Callable[[], T]) -> T:
    """Gives all ranks the result of rank 0's `work`, or its InputError."""
    result = fault = None
    if ranks.rank == 0:
        try:
            result = work()
        except InputError as error:
            fault = error
    result, error_args = ranks.broadcast((result, fault and fault.args))
    if error_args:
        raise fault or InputError(*error_args)
    return cast(T, result)


def _sample_portions(
    plan: EnginePlan,
    prompts: PromptSet,
    wanted: DecodingSettings,
    constraint: JsonSchemaConstraint | None,
    first: int,
    goes_on: Callable[[], bool],
) -> Iterator[list[list[Sample]]]:
    """Loads the model if any prompt is left from the `first` on, and yields the samples of a portion at a time."""
    ranks, count = plan.planner.ranks, wanted.num_samples
    ids = [it.ids for it in prompts.prompts for _ in range(count)]
    if first * count == len(ids):
        return
    seeds = sample_seeds(wanted.seed, ids)
    engine = load_engine(plan)
    assert plan.decoding
    size = math.ceil(_BATCHES_IN_PORTION * plan.decoding.limit.rows / count) * count * ranks.world_size
    for start in range(first * count, len(ids), size):
        if ranks.max(not goes_on())[0]:
            break
        requests = [
            Request(
                prompt,
                wanted.max_new_tokens,
                wanted.temperature,
                wanted.top_p,
                seed,
                constraint.new_logits_processor(prompt) if constraint else None,
            )
            for prompt, seed in zip(ids[start : start + size], seeds[start : start + size], strict=True)
        ]
        with ranks.watchdog.expecting_progress():
            engine.sample(requests)
        samples = [
            Sample(place % count, completion_text(prompts.tokenizer, it), it.finish_reason == "stop", {})
            for place, it in enumerate(requests)
        ]
        yield [samples[place : place + count] for place in range(0, len(samples), count)]
    engine.close()


def _digest(values: Iterable[object]) -> str:
    digest = xxhash.xxh3_128()
    for value in values:
        digest.update(json.dumps(value, default=str).encode())
    return digest.hexdigest()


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
        "the model": _digest(model),
        "the JSON schema": _digest([schema]),
        "the text of the prompts": _digest(it.ids for it in prompts.prompts),
    }


class _Results:
    """Scores a job's samples, chooses among them and writes them. Only rank 0 scores, counts and writes."""

    def __init__(
        self,
        prompts: PromptSet,
        metrics: list[Metric],
        settings: OutputSettings,
        ranks: Ranks,
        choosing: ChoiceJob | None,
    ) -> None:
        self._choosing = choosing
        self._answers: list[str] = []
        self._prompts = prompts
        self._metrics = metrics
        self._settings = settings
        self._ranks = ranks
        self._output: tuple[OutputFile, OutputFormat] | None = None
        self._counts: Counter[str] = Counter()
        self._sums = {which: dict.fromkeys(settings.metrics, 0.0) for which in ("all", "kept")}

    def check_metrics(self) -> None:
        choices = self._choosing.prompts if self._choosing else ()
        self._eval_prompts = self._prompts.eval_prompts(self._metrics, choices) if self._metrics else []

    def keep(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        """Those of a prompt's samples that --min_score and --keep leave. Further metrics break a tie."""
        if (least := self._settings.min_score) is not None:
            samples = [it for it in samples if it.scores[self._metrics[0].name] >= least]
        if self._settings.keep == "best" and samples:
            return [max(samples, key=lambda it: (it.stopped, *it.scores.values()))]
        return samples

    def resume(self, file: OutputFile, job: dict[str, object]) -> list[list[Sample]]:
        """Goes on with `file` if it is this job's, and returns the samples of the prompts that are done."""
        rows, choosing = [it.row for it in self._prompts.prompts], self._choosing
        is_csv = Path(str(self._settings.output)).suffix.lower() == ".csv"
        spelling = OutputFormat(
            rows,
            self._prompts.training_prompts(),
            list(self._settings.metrics),
            is_csv=is_csv,
            labels=choosing.choices.labels if choosing else None,
        )
        job = job | {"the data": _digest(spelling.rows)}
        job["the set of choices"] = _digest(it.names for it in choosing.prompts) if choosing else None
        if file.job:
            file.job.setdefault("the set of choices", None)
        file.refuse_other_job(
            [
                f"{name} was {before}, and is now {now}" if name.startswith("--") else f"{name} has changed"
                for name, now in job.items()
                if (before := file.job.get(name, now)) != now
            ]
        )
        # A function may have been repaired since. That is the same job if it gives the scores that it gave.
        sources = [it.rpartition(":")[0] for it in self._settings.metrics.values() if ":" in it]
        digests = [file_digest(Path(it).expanduser()) for it in sources if it != PYTHON_CALLABLE_MARKER]
        if len(digests) < len(sources) or file.job.get("functions") != digests:
            is_same = all(self._score(number, it) == it for number, it in enumerate(file.done))
            file.refuse_other_job([] if is_same else ["--eval_metric now scores its samples otherwise"])
        self._output = file, spelling
        file.resume(
            job | {"functions": digests}, itertools.chain([spelling.header], self._lines(file.done, 0))
        )
        self._count(file.done)
        if file.done:
            logger.info(f"{file.path} has {len(file.done):,} of {len(rows):,} prompts from an earlier start.")
        return file.done

    def add(self, portion: list[list[Sample]]) -> list[list[Sample]]:
        """Scores and writes the samples of the next prompts."""
        first = self._counts["prompts"]
        portion = [self._score(number, it) for number, it in enumerate(portion, first)]
        self._count(portion)
        if self._output:
            self._output[0].append(portion, self._lines(portion, first))
            logger.info(f"{self._counts['prompts']:,} of {len(self._prompts.prompts):,} prompts are done.")
        return portion

    def log_summary(self, trained: Choices | None) -> None:
        """`trained` has the labels that the run learned, if its answers were such."""
        counts = self._counts
        labels = {it.strip() for it in trained.labels} if trained and not self._choosing else set()
        if labels and (strays := describe_non_labels(self._answers, labels)):
            logger.warning(strays)
        if counts["cut off"]:
            logger.warning(
                f"{counts['cut off']} completion(s) reached --max_new_tokens or the context's end before a stop token."
            )
        is_chosen = counts["kept"] < counts["all"]
        for name in self._settings.metrics if counts["all"] else ():
            line = f"{name}: {self._sums['all'][name] / counts['all']:.4f} over {counts['all']:,} samples"
            if is_chosen and counts["kept"]:
                line += (
                    f", and {self._sums['kept'][name] / counts['kept']:.4f} over the {counts['kept']:,} kept"
                )
            logger.info(f"{line}.")
        if is_chosen and not counts["kept"]:
            logger.warning("No sample reached --min_score.")
        if self._output:
            logger.info(f"{self._output[0].path} has {counts['kept']:,} rows.")

    def _score(self, number: int, samples: Sequence[Sample]) -> list[Sample]:
        if not self._metrics:
            return list(samples)
        prompt = self._eval_prompts[number]
        scored = []
        for sample in samples:
            self._ranks.watchdog.tick()
            text = prompt.without_closing(sample.answer)
            scores = {it.name: it.score(text, prompt, is_cut_off=not sample.stopped) for it in self._metrics}
            scored.append(sample._replace(scores=scores))
        return scored

    def _lines(self, portion: Sequence[Sequence[Sample]], first: int) -> Iterator[bytes]:
        assert self._output
        spelling = self._output[1]
        return (spelling.lines(number, self.keep(it)) for number, it in enumerate(portion, first))

    def _count(self, portion: Sequence[Sequence[Sample]]) -> None:
        for samples in portion:
            self._answers += (strip_reasoning_blocks(it.answer)[:_LONGEST_LABEL] for it in samples)
            self._counts.update({"prompts": 1, "cut off": sum(not it.stopped for it in samples)})
            for which, own in (("all", samples), ("kept", self.keep(samples))):
                self._counts[which] += len(own)
                for name in self._sums[which]:
                    self._sums[which][name] += sum(it.scores[name] for it in own)
