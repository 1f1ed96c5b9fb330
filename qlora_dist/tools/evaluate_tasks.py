"""`evaluate --tasks`: a model's scores on tasks of lm-evaluation-harness, beside its base's.

Only rank 0 runs the harness. It hands the requests to all ranks as tokens, so all make the same calls of the engine.
"""

import dataclasses
import datetime
import gc
import json
import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import cast

import jinja2
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from qlora_dist.checkpoint.adapter import MERGE_FILE
from qlora_dist.checkpoint.folder import RESULT_FILE
from qlora_dist.config.commands import EvaluateSettings
from qlora_dist.config.flags import is_url
from qlora_dist.config.settings import Settings
from qlora_dist.data.render.prompt_format import PromptFormat
from qlora_dist.data.render.template import choose_templates, with_fixed_date
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.choices import lengths_for_choices, warn_if_prompts_are_repeated
from qlora_dist.engine.core import EngineCore
from qlora_dist.engine.load import load_engine
from qlora_dist.engine.plan import EnginePlan, explaining_out_of_memory, plan_inference
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import InferenceModel, open_inference_model
from qlora_dist.engine.task_answers import answer_tasks
from qlora_dist.errors import InputError
from qlora_dist.eval.harness.compare import compare_results, prediction_lines
from qlora_dist.eval.harness.suite import PromptedModel, TaskSuite
from qlora_dist.eval.task_requests import TaskAnswers, TaskRequests
from qlora_dist.eval.task_scores import TaskEvaluation
from qlora_dist.memory.planner import DataLengths
from qlora_dist.models.save import build_generation_config
from qlora_dist.runtime.files import write_atomically
from qlora_dist.runtime.logs import shows_progress_bars
from qlora_dist.tools.evaluate import predictions_file
from qlora_dist.training.task_report import store_task_scores

logger = logging.getLogger(__name__)

_WITHOUT_BASE = "--compare_base false scores the fine-tuned model alone."


def run_task_evaluation(
    subject: InferenceModel, settings: Settings, asked: EvaluateSettings, ranks: Ranks
) -> TaskEvaluation:
    """Scores the model, and its base if it has one. All ranks call this, and get the same result."""
    subject.refuse_reward_model("--tasks")
    target, tokenizer = predictions_file(asked.predictions or None, ranks), subject.tokenizer()
    suite = _load_suite(subject, settings, asked, tokenizer) if ranks.rank == 0 else None
    requests = ranks.broadcast(suite.encoder.requests if suite else TaskRequests())
    run_stops = subject.record.prompt_format["stop_token_ids"] if subject.record else []
    stops = build_generation_config(subject.source, run_stops).eos_token_id or []

    plan = _plan_engine(subject, settings, requests, stops, ranks)
    warn_if_prompts_are_repeated(plan, [it for it in requests.scored if it.choices[1:]])
    loaded, layout = plan.source.settings, plan.step.layout
    base_plan = _plan_base(subject, plan, requests, stops) if asked.compare_base else None
    base = base_plan.source.settings if base_plan else None
    engine = load_engine(plan)
    answers = [_answer(engine, requests, tokenizer)]
    if base_plan is plan:
        logger.info("Now the base, with the adapter switched off.")
        with engine.adapter_disabled():
            answers.append(_answer(engine, requests, tokenizer))
    elif base_plan:
        engine.close()
        del engine, plan
        gc.collect()
        engine = load_engine(base_plan)
        answers.append(_answer(engine, requests, tokenizer))
    engine.close()
    if suite is None:
        return ranks.broadcast(cast(TaskEvaluation, None))

    own = suite.score(answers[0])
    theirs = suite.score(answers[1]) if base else None
    result = TaskEvaluation(
        scores=compare_results(suite, own, theirs),
        base_model=base.base_model if base else None,
        base_quantization=base.quantization if base else None,
        quantization=loaded.quantization,
        dtype=loaded.dtype,
        apply_chat_template=asked.apply_chat_template,
        fewshot_as_multiturn=asked.apply_chat_template and asked.fewshot_as_multiturn,
        system_instruction=asked.system_instruction,
        limit=asked.limit,
        max_length=suite.max_length,
        harness_version=suite.version,
        strategy=layout.name,
        world_size=ranks.world_size,
        warnings=suite.warnings + _cut_off_warnings(answers),
    )
    for warning in result.warnings:
        logger.warning(warning)
    if target:
        write_atomically(target, b"".join(prediction_lines(own, theirs)))
    if folder := _run_folder(subject, asked):
        store_task_scores(folder, result)
    return ranks.broadcast(result)


def _load_suite(
    subject: InferenceModel, settings: Settings, asked: EvaluateSettings, tokenizer: PreTrainedTokenizerBase
) -> TaskSuite:
    source, max_length = subject.source, settings.data.max_length
    if max_length and max_length > (source.context_length or max_length):
        raise InputError(
            f"--max_length is {max_length:,}, and the model's context is {source.context_length:,}.",
            "Remove it.",
        )
    model = PromptedModel(
        source.settings.base_model,
        source.config,
        build_generation_config(source, []),
        tokenizer,
        max_length,
        _chat_renderer(subject, settings, tokenizer) if asked.apply_chat_template else None,
    )
    suite = TaskSuite(asked, model, allows_remote_code=settings.model.trust_remote_code)
    requests = suite.encoder.requests
    logger.info(
        f"{len(suite.tasks):,} task(s): {sum(len(it.choices) for it in requests.scored):,} continuation(s) to score,"
        f" and {len(requests.generated):,} prompt(s) to complete."
    )
    return suite


def _chat_renderer(
    subject: InferenceModel, settings: Settings, tokenizer: PreTrainedTokenizerBase
) -> Callable[..., str]:
    """The run's chat template, with its variables and its date."""
    templates = choose_templates(
        settings.data.chat_template, tokenizer.chat_template, has_bos=bool(tokenizer.bos_token)
    )
    if not (template := templates.get("default") if isinstance(templates, dict) else templates):
        raise InputError(
            f"--apply_chat_template needs a chat template, and {subject.name} has none.",
            "Remove the flag, or give --chat_template.",
        )
    run = (
        PromptFormat.from_json(subject.record.prompt_format)
        if subject.record
        else PromptFormat(chat_template=template, date=datetime.date.today().isoformat())
    )
    variables = run.with_overrides(None, settings.data.chat_template_kwargs).variables
    dated = with_fixed_date(template, datetime.date.fromisoformat(run.date))

    def render(messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        try:
            return tokenizer.apply_chat_template(
                [it for it in messages if not (settings.data.drop_system_message and it["role"] == "system")],
                chat_template=dated,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **variables,
            )
        except jinja2.TemplateError as error:
            raise InputError(
                f"The chat template refuses a task's prompt: {error}",
                "A task's description and --system_instruction make a system turn. If the template has none, add"
                " --drop_system_message true, which is what the harness does then; or remove --apply_chat_template.",
            ) from None

    return render


def _plan_engine(
    model: InferenceModel, settings: Settings, requests: TaskRequests, stops: Collection[int], ranks: Ranks
) -> EnginePlan:
    wanted = settings.model
    planner = ModelPlanner.for_inference(model, ranks, wanted.quantization, wanted.dtype, wanted.fast_path)
    meta_model = planner.build()
    if requests.highest_token >= meta_model.vocab_size:
        raise InputError(
            f"The prompts have a token that {model.name} has no embedding for.",
            "If the run's chat template added it, remove --apply_chat_template.",
        )
    prompt = max((len(it.prompt) for it in requests.generated), default=1)
    lengths = lengths_for_choices(DataLengths(prompt, prompt), requests.scored)
    plan = plan_inference(settings, planner, meta_model, lengths)
    if requests.generated:
        plan.plan_decoding(stops, max(len(it.prompt) + it.max_new_tokens for it in requests.generated))
    return plan


def _plan_base(
    subject: InferenceModel, plan: EnginePlan, requests: TaskRequests, stops: Collection[int]
) -> EnginePlan | None:
    """`plan` itself if switching the adapter off gives the base, and None if the model has no known base."""
    located, ranks, run = plan.source.settings, plan.planner.ranks, subject.record
    if subject.adapter:
        if not plan.meta_model.frozen_values and subject.adapter.config.bias == "none":
            return plan
        name, revision, quantization = located.base_model, located.revision, located.quantization
    elif run:
        name, revision, quantization = (
            run.base_model,
            run.settings.get("revision"),
            run.settings["quantization"],
        )
        merge = subject.source.file(MERGE_FILE)
        if merge and json.loads(merge.read_bytes())["merge_base"] == "original":
            quantization = "none"
    else:
        if subject.source.file(MERGE_FILE):
            logger.warning(
                "This merged model doesn't record its base. To compare them, evaluate its adapter."
            )
        return None
    try:
        with ranks.local_main_first():
            base = dataclasses.replace(
                open_inference_model(None, name, revision, located.trust_remote_code), is_trained=False
            )
        settings = plan.settings.replace(base_model=name, quantization=quantization, dtype=located.dtype)
        base_plan = _plan_engine(base, settings, requests, stops, ranks)
        if run and not subject.adapter and base_plan.base_fingerprint != run.model_fingerprint:
            raise InputError(
                f"{name} is no longer the model that the run started from.", "Put that one back."
            )
        return base_plan
    except InputError as error:
        raise InputError(
            f"The base can't be scored. {error.cause}", f"{error.fix} {_WITHOUT_BASE}"
        ) from error


def _answer(engine: EngineCore, requests: TaskRequests, tokenizer: PreTrainedTokenizerBase) -> TaskAnswers:
    with (
        engine.ranks.watchdog.expecting_progress(),
        explaining_out_of_memory(engine.plan),
        tqdm(desc="Scoring", unit=" micro-batches", leave=False, disable=not shows_progress_bars()) as bar,
    ):
        return answer_tasks(engine, requests, tokenizer, bar.update)


def _cut_off_warnings(answers: list[TaskAnswers]) -> list[str]:
    return [
        f"{it.cut_off:,} of {whose} {len(it.generated):,} completions were cut off at their task's max_gen_toks."
        for whose, it in zip(("the model's", "the base's"), answers, strict=False)
        if it.cut_off
    ]


def _run_folder(subject: InferenceModel, asked: EvaluateSettings) -> Path | None:
    """That of the finished run whose own model this is. A checkpoint, a merged model or a URL has none."""
    folder = Path(subject.name).expanduser()
    made_by_run = subject.adapter.record if subject.adapter else subject.record
    return folder if made_by_run and not is_url(asked.adapter) and (folder / RESULT_FILE).is_file() else None
