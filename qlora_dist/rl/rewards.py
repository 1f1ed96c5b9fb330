"""The rewards of --reward_funcs: TRL's reward functions, reward models, and our metrics against a row's own answer.

A function is called once for each prompt, with all its completions. So no layout changes what a call gets.
"""

import copy
import dataclasses
import inspect
import logging
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsIndex

import numpy as np
from transformers import PreTrainedTokenizerBase, TrainerState

from qlora_dist.config.functions import FunctionSpec
from qlora_dist.config.settings import Settings
from qlora_dist.data.images import image_keys_in, load_verified_image
from qlora_dist.data.parse.values import column_key
from qlora_dist.data.prepare import PreparedData
from qlora_dist.errors import InputError
from qlora_dist.eval.metrics import EvalPrompt, Metric, validate_metrics
from qlora_dist.eval.user_code import FunctionLoader, UserFunction, UserFunctionError, describe_exception
from qlora_dist.rl.calls import CallRunner, UserCall
from qlora_dist.rl.reward_model import LearnedReward
from qlora_dist.rl.rollout import PromptRow, Rollout, read_prompt_rows

logger = logging.getLogger(__name__)

_CONTRACT = (
    "It must return a list with a finite number or None for each completion, whatever the model wrote."
)
_OWN_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_ANSWERS_VALIDATED = 2000
_TRIAL_COMPLETION = "The answer is 4."


@dataclass
class _Reward:
    """A function, one of our metrics, or a reward model."""

    name: str
    function: UserFunction | None
    metric: str = ""
    model: LearnedReward | None = None
    wants_messages: bool = False


@dataclass
class _CallResult:
    values: list[float] = field(default_factory=list)
    """NaN where the function gave None."""
    columns: dict[str, list[str]] = field(default_factory=dict)
    metrics: list[tuple[str, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Rewards:
    """The rewards of a batch. Each array is [prompts, completions], and NaN where there is none."""

    by_function: dict[str, np.ndarray]
    total: np.ndarray
    columns: list[dict[str, list[str]]]
    """For each prompt, what its functions gave to `log_extra`."""
    metrics: dict[str, float]
    """The means of what they gave to `log_metric`."""


class RewardFunctions:
    """Scores groups of rollouts. All ranks call each method together, and get the same."""

    def __init__(
        self, settings: Settings, loader: FunctionLoader, data: PreparedData, runner: CallRunner
    ) -> None:
        def open_reward(name: str, spec: FunctionSpec) -> _Reward:
            if not spec.origin:
                return _Reward(name, None, spec.name)
            if not spec.is_model:
                return _Reward(name, loader.load(spec, "reward_funcs"))
            date = data.prompt_format.date
            return _Reward(
                name, None, model=LearnedReward(spec.origin, settings, runner.ranks, date, data.max_length)
            )

        grpo = settings.grpo
        self._rewards = list(map(open_reward, grpo.reward_names, grpo.reward_specs))
        self.models = [it.model for it in self._rewards if it.model]
        self._weights = np.array(grpo.reward_weights or [1.0] * len(self._rewards))
        self._group_size = grpo.num_generations
        self._data = data
        self._columns: list[str] = data.summary["reward_columns"]
        self._runner = runner
        self._has_warned_of_none = False

    def load_models(self) -> None:
        """Loads the reward models that aren't loaded yet."""
        for model in self.models:
            model.load()

    def score(
        self, rows: Sequence[PromptRow], groups: Sequence[Sequence[Rollout]], state: TrainerState
    ) -> Rewards:
        self.load_models()
        pairs = list(zip(rows, groups, strict=True))
        results = self._runner.run([self._call(it, *pair, state) for it in self._rewards for pair in pairs])
        values = np.array([it.values for it in results]).reshape(len(self._rewards), len(rows), -1)
        is_unscored = np.isnan(values).all(axis=0)
        if is_unscored.any() and not self._has_warned_of_none:
            self._has_warned_of_none = True
            place = rows[int(is_unscored.any(axis=1).argmax())].place
            logger.warning(
                f"Every reward gave None for a completion of {place}. Nothing is learned from such."
            )
        columns: list[dict[str, list[str]]] = [{} for _ in rows]
        logged = defaultdict(list)
        for number, result in enumerate(results):
            columns[number % len(rows)] |= result.columns
            for name, value in result.metrics:
                logged[name].append(value)
        return Rewards(
            {it.name: own for it, own in zip(self._rewards, values, strict=True)},
            np.where(is_unscored, np.nan, np.nansum(values * self._weights[:, None, None], axis=0)),
            columns,
            {name: math.fsum(own) / len(own) for name, own in logged.items()},
        )

    def check(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Refuses rewards that can't work on this data, by trying each on the first row of each source."""
        data = self._data
        stores = [it for it in (data.train, data.eval) if it is not None]
        if metrics := [Metric(it.metric) for it in self._rewards if it.metric]:
            for store in stores:
                rows = read_prompt_rows(data, store, range(len(store)))
                check_answers(metrics, rows, may_lack=len(metrics) < len(self._rewards))
        for store in stores:
            for row in read_prompt_rows(
                data, store, np.unique(store.origins["source"], return_index=True)[1]
            ):
                text = row.record.expected or _TRIAL_COMPLETION
                ids = tokenizer(text, add_special_tokens=False).input_ids
                trial = Rollout(
                    ids, messages=[{"role": "assistant", "content": text}], answer=text, stopped=True
                )
                for reward in filter(lambda it: it.function, self._rewards):
                    self._try(reward, row, [trial] * self._group_size)
                for model in self.models:
                    model.check(row, trial)

    def _try(self, reward: _Reward, row: PromptRow, group: Sequence[Rollout]) -> None:
        """Calls the function, and again with messages if it has treated a text as those."""
        misuses: list[str] = []
        call = self._call(reward, row, group, TrainerState(max_steps=1), lambda it: _WatchedText(it, misuses))
        watched: UserCall[_CallResult | None] = UserCall(
            call.subject,
            call.start,
            lambda value: None if misuses else call.read_result(value),
            lambda error: None if misuses else call.read_exception(error),
        )
        if self._runner.run([watched]) == [None]:
            reward.wants_messages = True
            self._try(reward, row, group)
            logger.info(f"The reward {reward.name} reads messages, so it gets each text as one.")

    def _call(
        self,
        reward: _Reward,
        row: PromptRow,
        group: Sequence[Rollout],
        state: TrainerState,
        wrap_text: Callable[[str], str] = str,
    ) -> UserCall[_CallResult]:
        subject, result = f"For {row.place}, the reward {reward.name}", _CallResult()

        def start() -> object:
            if reward.model:
                return reward.model.score(row, group)
            if not reward.function:
                return [_score_by_metric(reward.metric, row, it) for it in group]
            arguments: dict[str, Any] = self._arguments(reward, row, group) | {
                "trainer_state": state,
                "log_extra": lambda column, values: result.columns.update(
                    {str(column): list(map(str, values))}
                ),
                "log_metric": lambda name, value: result.metrics.append((str(name), float(value))),
            }
            for name in ("prompts", "completions"):
                arguments[name] = [wrap_text(it) if isinstance(it, str) else it for it in arguments[name]]
            return reward.function(**_accepted_by(reward.function, arguments))

        def read_exception(error: BaseException) -> _CallResult:
            raise UserFunctionError(
                f"{subject} raised {describe_exception(error)}", self._fix_for(reward, error)
            ) from error

        def read_result(value: object) -> _CallResult:
            return dataclasses.replace(result, values=_check_values(value, group, subject))

        return UserCall(subject, start, read_result, read_exception)

    def _fix_for(self, reward: _Reward, error: BaseException) -> str:
        if reward.model:
            return "Give a reward model whose template takes these messages, and that fits beside the policy."
        if isinstance(error, ImportError):
            return "Install the package that it needs."
        columns = f"The rows' columns are {self._columns[:40]}."
        given = {
            *_OWN_ARGUMENTS,
            *self._column_arguments(reward),
            *["image", "images"] * bool(self._data.image_store),
        }
        for name, it in _parameters(reward.function).items() if reward.function else ():
            if (
                it.default is it.empty
                and it.kind not in (it.VAR_KEYWORD, it.VAR_POSITIONAL)
                and name not in given
            ):
                return (
                    f"Its parameter {name} must be a column. {columns} Rename one, or call it from a function of your"
                    f" own that gives it {name}."
                )
        return (
            "Correct it: it must give a number or None, whatever the model wrote."
            + f" {columns}" * isinstance(error, KeyError)
        )

    def _column_arguments(self, reward: _Reward) -> dict[str, str]:
        """The column of each keyword. A parameter `answer` also takes a table's `Answer`."""
        by_key = {column_key(name): name for name in self._columns}
        parameters = _parameters(reward.function) if reward.function else ()
        spelled_otherwise = {it: by_key[column_key(it)] for it in parameters if column_key(it) in by_key}
        named = spelled_otherwise | {name: name for name in self._columns}
        return {keyword: name for keyword, name in named.items() if keyword not in _OWN_ARGUMENTS}

    def _arguments(self, reward: _Reward, row: PromptRow, group: Sequence[Rollout]) -> dict[str, object]:
        """A list for each argument. They are copies, so that a function may change them."""
        assert reward.function
        prompt = row.record.prompt
        if reward.wants_messages and not isinstance(prompt, list):
            prompt = [{"role": "user", "content": prompt or ""}]
        columns = {
            keyword: row.record.columns.get(name) for keyword, name in self._column_arguments(reward).items()
        }
        arguments: dict[str, object] = {
            name: [copy.deepcopy(value) for _ in group]
            for name, value in (columns | {"prompts": prompt}).items()
        }
        if self._data.image_store and (named := {"image", "images"} & _parameters(reward.function).keys()):
            # Only for a function that names them, since decoding takes time.
            images = [
                load_verified_image(self._data.image_store[key].path, key) for key in image_keys_in(row.ids)
            ]
            arguments |= {
                name: [images if name == "images" else next(iter(images), None)] * len(group)
                for name in named
            }
        as_messages = isinstance(prompt, list)
        return arguments | {
            "completions": [
                copy.deepcopy(it.messages) if as_messages else it.messages[0]["content"] for it in group
            ],
            "completion_ids": [list(it.token_ids) for it in group],
        }


def _parameters(function: UserFunction) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _accepted_by(function: UserFunction, arguments: dict[str, object]) -> dict[str, object]:
    parameters = _parameters(function)
    takes_any = any(it.kind is it.VAR_KEYWORD for it in parameters.values())
    return {name: it for name, it in arguments.items() if takes_any or name in parameters}


def _score_by_metric(name: str, row: PromptRow, rollout: Rollout) -> float | None:
    if row.record.expected is None:
        return None
    prompt = row.as_eval_prompt()
    return Metric(name).score(prompt.without_closing(rollout.answer), prompt, is_cut_off=not rollout.stopped)


def _check_values(returned: object, group: Sequence[Rollout], subject: str) -> list[float]:
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, list | tuple):
        raise UserFunctionError(f"{subject} returned {values!r:.200}, which is no list.", _CONTRACT)
    if len(values) != len(group):
        raise UserFunctionError(
            f"{subject} returned {len(values):,} value(s) for {len(group)} completion(s).", _CONTRACT
        )
    checked = []
    for value, rollout in zip(values, group, strict=True):
        value = value.tolist() if hasattr(value, "tolist") else value
        # Beyond float32, an advantage would be infinite.
        if value is not None and not (isinstance(value, numbers.Real) and abs(value) < 1e30):  # type: ignore[operator]
            shown = "NaN" if value != value else f"{value!r:.200}"
            text = rollout.messages[-1]["content"][:200]
            raise UserFunctionError(f"{subject} returned {shown} for the completion {text!r}.", _CONTRACT)
        checked.append(math.nan if value is None else float(value))
    return checked


def check_answers(metrics: Sequence[Metric], rows: Iterable[PromptRow], *, may_lack: bool = False) -> None:
    """Refuses our metrics if rows have no answer to compare with. With `may_lack`, only if none has."""
    answered: list[EvalPrompt] = []
    lacking = []
    for row in rows:
        if row.record.expected is None:
            lacking.append(row.place)
        elif len(answered) < _ANSWERS_VALIDATED:
            answered.append(row.as_eval_prompt())
    if lacking and (built_in := next((it.name for it in metrics if not it.function), None)):
        cause = f"{built_in} compares with a row's own answer, and {len(lacking):,} row(s) have none, as {lacking[0]}."
        if not (may_lack and answered):
            raise InputError(
                cause, "Name the answers' column with --completion_column, or give a function of your own."
            )
        logger.warning(f"{cause} Only the other rewards score those.")
    if answered:
        validate_metrics(metrics, answered)


class _WatchedText(str):
    """A text that notices when a reward takes it for a list of messages, even if a `try` hides the error.

    `misuses` gets each key that is asked of a character, as in `text[0]["content"]`.
    """

    misuses: list[str]

    def __new__(cls, text: str, misuses: list[str] | None = None) -> "_WatchedText":
        watched = super().__new__(cls, text)
        watched.misuses = [] if misuses is None else misuses
        return watched

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        return _Character(super().__getitem__(key), self.misuses)

    def __iter__(self) -> Iterator[str]:
        return (_Character(it, self.misuses) for it in super().__iter__())


class _Character(_WatchedText):
    def __getitem__(self, key: Any) -> str:
        if isinstance(key, str):
            self.misuses.append(key)
        return super().__getitem__(key)

    @property
    def get(self) -> object:
        self.misuses.append("get")
        raise AttributeError("'str' object has no attribute 'get'")
