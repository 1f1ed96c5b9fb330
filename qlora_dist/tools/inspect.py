"""`inspect`: the examples as the model will see them, and the checks that need no device and no weights.

It leaves the tokens in the cache, so a login node can prepare a run. Only the checks, and the samples of
grpo, import torch.
"""

import contextlib
import datetime
import json
import logging
import sys
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from qlora_dist.checkpoint.format import RunRecord, read_run_record
from qlora_dist.checkpoint.migrate import settings_for_resume
from qlora_dist.config.commands import InspectSettings
from qlora_dist.config.settings import RunSettings, Settings, check_strategy_support
from qlora_dist.data.cache import Example
from qlora_dist.data.prepare import (
    PreparedData,
    prepare_data,
)
from qlora_dist.data.retained import RetainedSet
from qlora_dist.data.summary import (
    CLOSE_MARK,
    OPEN_MARK,
    dataset_warnings,
    decode_supervised_spans,
    example_title,
    format_data_summary,
    histogram_lines,
    label_table,
)
from qlora_dist.engine.tokenizer import check_framing, inherited_framing, prepare_tokenizer, read_retained_set
from qlora_dist.errors import ExitCode, InputError
from qlora_dist.eval.user_code import FunctionLoader
from qlora_dist.models.source import ModelSource, open_model
from qlora_dist.rl.tools import rollout_options
from qlora_dist.runtime import launch
from qlora_dist.runtime.logs import escape_control_chars, quiet_imports, shows_progress_bars
from qlora_dist.vision.processor import load_image_processor

logger = logging.getLogger(__name__)


def run_inspect(settings: Settings, options: InspectSettings) -> None:
    """Print the first examples and the data set's summary."""
    model, data = tokenize_without_weights(settings, may_resume=options.check)
    if options.check:
        retained = check_without_weights(settings, model, data)
    else:
        retained = _read_any_retained_set(settings, model, data)
    count = min(options.limit * (1 + data.train.has_pairs), len(data.train))
    examples = [data.train[index] for index in range(count)]
    groups: list[list[dict[str, Any]]] = []
    no_signal = None
    if settings.objective.has_rewards and count and not options.check:
        groups, no_signal = _sample_first_prompts(settings, data, count)
    if launch.rank() and groups:
        return
    if options.json:
        listed = [_example_to_json(example, data, model) for example in examples]
        if "preferences" in data.summary:
            listed = [
                it | {"is_good": not is_bad} for it, is_bad in zip(listed, data.train.is_bad, strict=False)
            ]
        for example, group in zip(listed, groups, strict=False):
            example["completions"] = [
                {name: it[name] for name in it if name not in ("step", "prompt")} for it in group
            ]
        summary = {**data.summary, "warnings": list(dataset_warnings(data.summary))}
        summary |= {"retained": retained.counts} if retained else {}
        print(json.dumps({"examples": listed, "summary": summary}))
    else:
        _print_examples(data, examples, model, groups)
        if retained:
            print(*retained.describe(), sep="\n")
        if options.check:
            print(
                "The flags and the data pass the check. Memory and output_dir are checked when the run starts."
            )
    if no_signal:
        logger.warning(no_signal)


def _sample_first_prompts(
    settings: Settings, data: PreparedData, count: int
) -> tuple[list[list[dict[str, Any]]], str | None]:
    if not settings.grpo.reward_funcs:
        logger.info(
            "With --reward_funcs, this also loads the model and shows its samples with their rewards."
        )
        return [], None
    with quiet_imports():
        from qlora_dist.distributed.ranks import init_distributed_ranks
        from qlora_dist.tools.inspect_rollouts import sample_rollouts

    parallel = settings.parallel
    with init_distributed_ranks(hang_minutes=parallel.hang_minutes, needs_group=parallel.offload) as ranks:
        return sample_rollouts(settings, data, count, FunctionLoader({}), ranks)


def tokenize_without_weights(
    settings: Settings, *, may_resume: bool = False
) -> tuple[ModelSource, PreparedData]:
    """Tokenise the data as training would, from the model's config and tokenizer alone.

    With `may_resume`, it does so as the run that the same flags would resume, if there is one.
    """
    if stored := _find_resumable_run(settings.run) if may_resume else None:
        settings = settings_for_resume(settings, stored.settings, stored.notes.data_rules)
    first_adapter = None
    if settings.adapter.init_adapter:
        # It imports peft, which takes seconds.
        from qlora_dist.engine.resolve import open_init_adapter, with_image_size_of

        first_adapter = open_init_adapter(settings)
        settings = with_image_size_of(settings, first_adapter)
    source = open_model(settings.model)
    prepare_tokenizer(source, settings, first_adapter)
    data = prepare_data(
        settings.data,
        source.tokenizer,
        context_length=source.context_length,
        vocab_size=source.vocab_size,
        start_date=datetime.date.today(),
        show_progress=shows_progress_bars(),
        objective=settings.objective.objective,
        processor=load_image_processor(source, source.tokenizer, settings.data.max_image_pixels),
        inherited=inherited_framing(source, first_adapter, stored),
        rollouts=rollout_options(settings, FunctionLoader({})),
    )
    check_framing(source, data)
    return source, data


def _find_resumable_run(run: RunSettings) -> RunRecord | None:
    if run.resume != "auto":
        return None if run.resume == "never" else read_run_record(Path(run.resume).expanduser())
    folder = Path(run.output_dir).expanduser()
    # One that crashed before it logged an update starts anew.
    places = [
        *folder.glob("checkpoint-*"),
        *(it.parent for it in folder.glob("metrics.jsonl") if it.stat().st_size),
    ]
    return next(filter(None, map(_read_record_if_intact, places)), None)


def _read_record_if_intact(folder: Path) -> RunRecord | None:
    with contextlib.suppress(InputError):  # The run itself deals with a damaged checkpoint.
        return read_run_record(folder)
    return None


def check_without_weights(settings: Settings, source: ModelSource, data: PreparedData) -> RetainedSet | None:
    """Refuse what training would, as far as that doesn't depend on the hardware. Returns any retained set."""
    import torch

    from qlora_dist.distributed.ranks import Ranks
    from qlora_dist.engine.resolve import open_init_adapter
    from qlora_dist.eval.eval_set import EvalSet
    from qlora_dist.models.lora import lora_config
    from qlora_dist.models.skeleton import build_empty_model
    from qlora_dist.remote.store import require_store_package
    from qlora_dist.rl.distillation import open_teacher
    from qlora_dist.rl.environment import Environment, prompt_eval_set
    from qlora_dist.rl.retention import initial_model, refuse_unknown_tokens, tokens_added_since
    from qlora_dist.rl.teacher_prompts import TeacherPrompts
    from qlora_dist.training.held_out import name_source_losses
    from qlora_dist.training.schedule import (
        refuse_idle_flags,
        refuse_missing_trackers,
        validate_best_model_metric,
    )

    if settings.parallel.strategy != "auto":
        check_strategy_support(settings, settings.parallel.strategy)
    refuse_missing_trackers(settings.run.trackers)
    if settings.run.remote_dir:
        require_store_package(settings.run.remote_dir)
    validate_best_model_metric(settings, name_source_losses(settings, data, data.eval).values())
    refuse_idle_flags(settings, has_eval=data.eval is not None)
    if settings.objective.has_teacher:
        TeacherPrompts.prepare(open_teacher(settings, source.tokenizer), settings.data, data)
        if data.eval is not None:
            prompt_eval_set(settings, data, data.eval, FunctionLoader({}))
    elif settings.objective.has_rewards:
        processor = load_image_processor(source, source.tokenizer, settings.data.max_image_pixels)
        environment = Environment.prepare(
            settings, data, source.tokenizer, processor, FunctionLoader({}), Ranks.alone()
        )
        if data.eval is not None:
            environment.eval_set(data.eval)
    elif data.eval is not None and settings.evaluation.metrics:
        EvalSet.from_dataset(
            settings.evaluation, data, data.eval, source.tokenizer, {}, context_length=source.context_length
        )
    if retained := _read_any_retained_set(settings, source, data):
        added = tokens_added_since(initial_model(source, open_init_adapter(settings)), source.tokenizer)
        refuse_unknown_tokens(retained, added, source.tokenizer, is_apart=settings.adapter.is_full_finetune)
    if not (settings.adapter.is_full_finetune or settings.adapter.init_adapter):
        lora_config(
            build_empty_model(source.config, torch.float32, settings.model.trust_remote_code),
            settings.adapter,
        )
    return retained


def _read_any_retained_set(settings: Settings, source: ModelSource, data: PreparedData) -> RetainedSet | None:
    return read_retained_set(settings, source, data.prompt_format) if settings.retain.retain_dataset else None


def _example_to_json(example: Example, data: PreparedData, model: ModelSource) -> dict[str, object]:
    ids = [token if token >= 0 else model.config.image_token_id for token in example.input_ids.tolist()]
    images = {"images": paths} if (paths := _image_paths(example, data)) else {}
    return {"input_ids": ids, "labels": example.labels.tolist(), **images}


def _image_paths(example: Example, data: PreparedData) -> list[str]:
    return [str(path) for path in data.image_store.paths(example.input_ids)]


def _describe_completion(line: dict[str, Any]) -> str:
    def shown(value: float | None) -> str:
        return "None" if value is None else f"{value:.4g}"

    each = ", ".join(f"{name} {shown(value)}" for name, value in line["rewards"].items())
    cut = "" if line["stopped"] else ", cut off"
    return f"Reward {shown(line['reward'])} ({each}), advantage {line['advantage']:+.2f}{cut}:"


def _print_examples(
    data: PreparedData, examples: list[Example], model: ModelSource, groups: list[list[dict[str, Any]]]
) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    # rich would exit with 1, the code of a crash.
    vars(console)["on_broken_pipe"] = lambda: sys.exit(ExitCode.CLOSED_PIPE)
    for index, example in enumerate(examples):
        counts = f"{len(example.input_ids):,} tokens, {data.train.supervised[index]:,} supervised"
        counts += (
            ", of the same conversation" if data.train.continues[index] and not data.train.has_pairs else ""
        )
        title = f"{example_title(data.summary, data.train, index)}: {counts}, between {OPEN_MARK} and {CLOSE_MARK}"
        is_prompt = "reward_columns" in data.summary
        console.print(
            f"Prompt {index + 1}: {len(example.input_ids):,} tokens" if is_prompt else title, style="bold"
        )
        for path in _image_paths(example, data):
            console.print(f"Image: {escape_control_chars(path)}")
        shown = Text()
        for text, supervised in decode_supervised_spans(example, model.tokenizer):
            shown.append(
                f"{OPEN_MARK}{text}{CLOSE_MARK}" if supervised else text, "green" if supervised else "dim"
            )
        console.print(shown, end="\n" if shown.plain.endswith("\n") else "\n\n")
        if is_prompt and (answer := next(data.train.prompt_records([index])).expected):
            console.print(f"Its answer: {escape_control_chars(answer)}", end="\n\n")
        for line in groups[index] if groups else ():
            console.print(_describe_completion(line), style="bold")
            console.print(escape_control_chars(line["completion"]), style="green", end="\n\n")
    if table := label_table(data.summary.get("labels")):
        console.print("Rows of each label", style="bold")
        console.print("\n".join(table), end="\n\n")
    console.print("Lengths in tokens", style="bold")
    console.print(
        "\n".join([*histogram_lines(data.summary["histogram"]), "", *format_data_summary(data.summary)])
    )
