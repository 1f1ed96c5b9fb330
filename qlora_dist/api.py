"""The Python calls. The commands call them too, and the heavy libraries are imported only once they are."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, cast

from qlora_dist.errors import ExitCode, InputError
from qlora_dist.result import RunResult
from qlora_dist.runtime import launch
from qlora_dist.runtime.launch import StopListener
from qlora_dist.runtime.logs import AlreadyReported, logging_as_library, quiet_imports

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import TrainerCallback, TrainingArguments

    from qlora_dist.config.parser import ParsedSettings
    from qlora_dist.eval.metrics import MetricFunction
    from qlora_dist.eval.task_scores import TaskEvaluation
    from qlora_dist.export.merge import MergeResult
    from qlora_dist.tools.evaluate import Evaluation
    from qlora_dist.tools.generate.command import GeneratedAnswer
    from qlora_dist.tools.generate.rewards import RewardedRow

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
_NOT_GIVEN = "\0"


def finetune(
    base_model: PathLike | None = None,
    dataset: object = None,
    *,
    output_dir: PathLike | None = None,
    config: PathLike | None = None,
    callbacks: Sequence["TrainerCallback"] | None = None,
    args: "TrainingArguments | None" = None,
    peft_config: "LoraConfig | None" = None,
    **flags: object,
) -> RunResult:
    """Train as `sft` does or, with `objective`, as that command. Each flag is a keyword, and beats the configs.

    `dataset` is what --dataset takes, or a Dataset, a DataFrame or a list of rows. Bad settings or data raise
    InputError. A run that stops, diverges or fails its gate returns with that status.
    """
    from qlora_dist.python_args import ApiCallArguments

    with _as_a_call():
        call = ApiCallArguments.from_keywords(
            flags, base_model=base_model, dataset=dataset, output_dir=output_dir, config=config
        )
        return train(
            functools.partial(call.training_settings, args, peft_config), callbacks or (), call.functions
        )


def evaluate(
    adapter: PathLike | None = None, dataset: object = None, **flags: object
) -> "Evaluation | TaskEvaluation":
    """Measure as `qlora-dist evaluate` does, on a data set or on `tasks`. The result has the fields of its JSON."""
    from qlora_dist.config.commands import EvaluateSettings
    from qlora_dist.python_args import ApiCallArguments

    with _as_a_call():
        call = ApiCallArguments.from_keywords(flags, adapter=adapter, dataset=dataset)
        result, _ = measure(
            lambda defaults, _: call.settings("evaluate", EvaluateSettings, defaults), call.functions
        )
        return result


def generate(
    adapter: PathLike | None = None, prompt: str | None = None, **flags: object
) -> list["GeneratedAnswer | RewardedRow"]:
    """Answer as `qlora-dist generate` does. Each result has `answer`, `prompt`, `stopped`, `scores` and its `row`.

    With choices, it has `probabilities` too. With a reward model, each has its `row` and that row's `reward`.
    """
    from qlora_dist.config.commands import GENERATE_SECTIONS
    from qlora_dist.python_args import ApiCallArguments

    with _as_a_call():
        call = ApiCallArguments.from_keywords(flags, adapter=adapter, prompt=prompt)
        model, prompts, decoding, job = call.parse_sections("generate", GENERATE_SECTIONS)
        with quiet_imports():
            from qlora_dist.tools.generate.command import run_generation

        return list(run_generation(model, prompts, decoding, job, call.functions))


def merge(adapter: PathLike, output_dir: PathLike, **flags: object) -> "MergeResult":
    """Write a stand-alone model as `qlora-dist merge` does. The result has the figures of its check."""
    from qlora_dist.config.commands import MergeSettings
    from qlora_dist.config.model import ParallelSettings
    from qlora_dist.python_args import ApiCallArguments

    with _as_a_call():
        [settings] = ApiCallArguments.from_keywords(
            flags, adapter=adapter, output_dir=output_dir
        ).parse_sections("merge", [MergeSettings])
        with quiet_imports():
            from qlora_dist.distributed.ranks import init_distributed_ranks
            from qlora_dist.export.merge import run_merge

        if launch.world_size() == 1:
            return run_merge(settings)
        with init_distributed_ranks(hang_minutes=ParallelSettings.hang_minutes) as ranks:
            return ranks.broadcast(run_merge(settings) if ranks.rank == 0 else cast("MergeResult", None))


def train(
    parse: Callable[[], "ParsedSettings"],
    callbacks: Sequence["TrainerCallback"] = (),
    functions: Mapping[str, "MetricFunction"] | None = None,
) -> RunResult:
    """Internal: train with the settings that `parse` gives, then merge and push if they ask for it."""
    # Listen from the first moment: a signal may come while the libraries are still being imported.
    with StopListener().catching_signals() as listener:
        parsed = parse()
        launch.refuse_unconnected_processes()
        for note in parsed.notes:
            logger.info(note)
        with quiet_imports():
            from qlora_dist.export.merge import merge_and_push
            from qlora_dist.training.job import run_training

        result, last_lines = run_training(parsed.settings, listener, callbacks, parsed.config_file, functions)
    merge_and_push(parsed.settings, result)
    for line in last_lines:
        logger.info(line)
    return result


def measure(
    parse: Callable[[Mapping[str, object], bool], "ParsedSettings"],
    functions: Mapping[str, "MetricFunction"] | None = None,
) -> tuple["Evaluation | TaskEvaluation", "ParsedSettings"]:
    """Internal: evaluate. `parse` takes defaults, and whether this is the second and last time that it is called."""
    # The flags name the model, and the model's run then supplies defaults for them.
    first = parse({"base_model": "", "dataset": _NOT_GIVEN}, False)
    model, data = first.settings.model, first.settings.data
    retains, has_data = first.settings.retain.retain_dataset, data.dataset != _NOT_GIVEN or data.eval_dataset
    if first.extra.tasks:
        first.extra.check_with(first.given)
    elif not (has_data or retains):
        raise InputError("There is no data.", "Give --dataset, or --tasks.")
    launch.refuse_unconnected_processes()
    with quiet_imports():
        from qlora_dist.distributed.ranks import init_distributed_ranks
        from qlora_dist.engine.resolve import open_inference_model
        from qlora_dist.tools.evaluate import (
            inherited_flags,
            inherited_retain_flags,
            run_drift_evaluation,
            run_evaluation,
        )

    parallel = first.settings.parallel
    with init_distributed_ranks(hang_minutes=parallel.hang_minutes, needs_group=parallel.offload) as ranks:
        with ranks.local_main_first():
            subject = open_inference_model(
                first.extra.adapter, model.base_model or None, model.revision, model.trust_remote_code
            )
        if first.extra.tasks:
            with quiet_imports():
                from qlora_dist.tools.evaluate_tasks import run_task_evaluation

            located = {"base_model": subject.source.settings.base_model, "quantization": subject.quantization}
            parsed = parse({**located, "dataset": _NOT_GIVEN}, True)
            for note in parsed.notes:
                logger.info(note)
            return run_task_evaluation(subject, parsed.settings, parsed.extra, ranks), parsed
        is_named = "objective" in first.given or not has_data  # Any run has a drift, which is read as sft's.
        defaults = inherited_flags(subject, first.settings.objective.objective if is_named else None)
        defaults |= inherited_retain_flags(subject) if retains else {}
        defaults |= {} if has_data else {"choices": None}
        if "loss_type" in first.given:
            defaults |= dict.fromkeys(("loss_weights", "label_smoothing", "simpo_gamma"))
        defaults |= {"reward_weights": None} if "reward_funcs" in first.given else {}
        if "teacher_model" in first.given:
            defaults |= dict.fromkeys(("teacher_quantization", "teacher_revision"))
        parsed = parse({**defaults, "dataset": data.eval_dataset or _NOT_GIVEN}, True)
        for note in parsed.notes:
            logger.info(note)
        if not has_data:
            return run_drift_evaluation(subject, parsed.settings, ranks, parsed.extra.predictions), parsed
        settings = (
            parsed.settings.replace(eval_dataset=None) if data.dataset == _NOT_GIVEN else parsed.settings
        )
        return run_evaluation(subject, settings, ranks, parsed.extra.predictions, functions), parsed


@contextlib.contextmanager
def _as_a_call() -> Iterator[None]:
    with logging_as_library():
        try:
            yield
        except AlreadyReported as failure:
            if failure.code != ExitCode.BAD_INPUT:
                raise
            cause, _, fix = str(failure).rpartition("\nFix: ")
            raise InputError(cause, fix) from failure
