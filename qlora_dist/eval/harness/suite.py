"""A suite of the harness's tasks: it loads their data, builds their prompts once, and scores each model's answers."""

import contextlib
import io
import logging
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import datasets
import lm_eval
import numpy as np
from lm_eval.api.group import Group
from lm_eval.api.task import Task
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator_utils import get_sample_size
from lm_eval.models.utils import resolve_max_length
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from qlora_dist.config.tasks import TaskSettings
from qlora_dist.errors import InputError
from qlora_dist.eval.harness.index import (
    find_tasks,
    multimodal_refusal,
    refuse_unfit_tasks,
    unsafe_code_refusal,
)
from qlora_dist.eval.harness.requests import EngineLM, RequestEncoder
from qlora_dist.eval.task_requests import TaskAnswers
from qlora_dist.runtime.launch import temporary_env
from qlora_dist.runtime.logs import shows_progress_bars, summarize_error

HarnessResults = Mapping[str, Any]
"""What `lm_eval.evaluate` returns, with its samples."""

_MOST_WARNINGS = 3


@dataclass(frozen=True)
class PromptedModel:
    """What the prompts depend on, of the model that will get them."""

    name: str
    config: PreTrainedConfig
    generation: GenerationConfig
    tokenizer: PreTrainedTokenizerBase
    max_length: int | None
    render_chat: Callable[..., str] | None
    """Takes messages and `add_generation_prompt`. None for plain prompts."""


class _BuiltTask:
    """A task whose requests are built already, so that a second model gets the very same, and no time is lost."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def __getattr__(self, name: str) -> Any:
        return getattr(self._task, name)

    def build_all_requests(self, **_: object) -> None:
        for instance in self._task.instances:
            instance.resps, instance.filtered_resps = [], {}


class TaskSuite:
    """The tasks that were asked for, with their requests as tokens. Making it refuses whatever can't run."""

    version: str = lm_eval.__version__

    def __init__(self, settings: TaskSettings, model: PromptedModel, *, allows_remote_code: bool) -> None:
        self.max_length: int = model.max_length or resolve_max_length(model.config, model.tokenizer)
        self.encoder = RequestEncoder(model.tokenizer, self.max_length, model.generation)
        self.warnings: list[str] = []
        self._settings = settings
        names = settings.task_names
        # Tasks that make their documents to a length, such as RULER, find the tokenizer by this.
        manager = find_tasks(names, settings.include_path, {"pretrained": model.name})
        refuse_unfit_tasks(
            manager,
            names,
            allows_unsafe_code=settings.confirm_run_unsafe_code,
            allows_remote_code=allows_remote_code,
        )
        with _harness_state():
            with _explaining_failure(f"Can't load {', '.join(names)}"):
                loaded = manager.load(names)
            self.tasks: dict[str, Task] = loaded["tasks"]
            self.groups: dict[str, Group] = loaded["groups"]
            if not self.tasks:
                raise InputError(
                    f"There is no task in {', '.join(names)}.", "List some under the group's `task`."
                )
            for name, task in self.tasks.items():
                self._build_requests(name, task, model)
        if cut := [f"{count:,} of {name}" for name, count in self.encoder.truncated.items() if count]:
            self.warnings.append(
                f"Prompts lost their first tokens, to fit a context of {self.max_length:,}: {', '.join(cut)}."
            )

    def _build_requests(self, name: str, task: Task, model: PromptedModel) -> None:
        settings = self._settings
        # A task in Python may say these only now.
        if getattr(task, "MULTIMODAL", False):
            raise multimodal_refusal(name)
        if getattr(task, "UNSAFE_CODE", False) and not settings.confirm_run_unsafe_code:
            raise unsafe_code_refusal(name)
        own = task.get_config("num_fewshot")
        if own == 0 and settings.num_fewshot:
            self.warnings.append(f"{name} takes no solved examples, whatever --num_fewshot says.")
        elif settings.num_fewshot is not None or own is None:
            task.set_config(key="num_fewshot", value=settings.num_fewshot or 0)
        task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)
        # The harness draws a progress bar wherever it runs.
        bars = (
            contextlib.nullcontext() if shows_progress_bars() else contextlib.redirect_stderr(io.StringIO())
        )
        with _explaining_failure(f"Can't build the prompts of {name}"), bars:
            task.build_all_requests(
                limit=get_sample_size(task, settings.limit),
                system_instruction=settings.system_instruction,
                apply_chat_template=settings.apply_chat_template,
                fewshot_as_multiturn=settings.fewshot_as_multiturn,
                chat_template=model.render_chat,
            )
        self.encoder.add(task.instances)

    def score(self, answers: TaskAnswers) -> HarnessResults:
        """Has the harness filter and score one model's answers."""
        tasks = {name: _BuiltTask(task) for name, task in self.tasks.items()}
        with _harness_state(), _collecting_warnings(self.warnings):
            return lm_eval.evaluate(
                lm=EngineLM(self.encoder, answers),
                task_dict={"tasks": tasks, "groups": self.groups},
                limit=self._settings.limit,
                bootstrap_iters=0,
                confirm_run_unsafe_code=self._settings.confirm_run_unsafe_code,
            )


@contextlib.contextmanager
def _harness_state() -> Iterator[None]:
    """Sets the harness's own seeds, and stops `datasets` and `evaluate` from reporting each load. Then undoes that."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        counts = "HF_UPDATE_DOWNLOAD_COUNTS"
        undo.callback(setattr, datasets.config, counts, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS)
        undo.enter_context(temporary_env({counts: "0"}))
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
        if not (shows_progress_bars() or datasets.are_progress_bars_disabled()):
            undo.callback(datasets.enable_progress_bars)
            datasets.disable_progress_bars()
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        yield


@contextlib.contextmanager
def _explaining_failure(what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ImportError as error:
        raise InputError(
            f"{what}: {summarize_error(error, 2)}", "Install the package that the task needs."
        ) from error
    except OSError as error:
        raise InputError(
            f"{what}, since its data can't be fetched: {summarize_error(error, 2)}",
            "Check its dataset_path and data_files, which start at the working folder. For the hub's data, check the"
            " network and `hf auth login`; or run once where there is a network, and share HF_HOME.",
        ) from error
    except Exception as error:  # A task is any code, with any template.
        raise InputError(
            f"{what}: {summarize_error(error, 2)}",
            "Check the task's YAML file against its data, and --num_fewshot.",
        ) from error


class _FirstLines(logging.Handler):
    """Keeps the first line of each different warning."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.lines[record.getMessage().strip().partition("\n")[0]] = None


@contextlib.contextmanager
def _collecting_warnings(warnings: list[str]) -> Iterator[None]:
    """Adds the harness's first few warnings, such as of a label that is none of the choices."""
    handler, theirs = _FirstLines(), logging.getLogger("lm_eval")
    theirs.addHandler(handler)
    try:
        yield
    finally:
        theirs.removeHandler(handler)
    said = [f"The harness says: {line}" for line in handler.lines][:_MOST_WARNINGS]
    warnings += [it for it in said if it not in warnings]
