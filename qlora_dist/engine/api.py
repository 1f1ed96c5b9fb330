"""`qlora_dist.Engine`: the engine for a user's own training loop, in one process or under any launcher."""

import contextlib
import datetime
import functools
import gc
import inspect
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from qlora_dist.config.settings import PATH_FLAGS, Settings
from qlora_dist.data.cache import IGNORE_LABEL, Example
from qlora_dist.data.images import ImageInfo
from qlora_dist.data.in_memory import rows_of_table
from qlora_dist.data.prepare import DataPipeline
from qlora_dist.data.render.prompt_format import PromptFormat
from qlora_dist.distributed.ranks import Ranks, SharedRanks
from qlora_dist.engine.arguments import (
    TokenLimits,
    as_list,
    check_number,
    check_path,
    fingerprint,
    parse_engine_flags,
    parse_examples,
)
from qlora_dist.engine.checks.checksums import ModelCheckError
from qlora_dist.engine.checks.int8_gradient import confirm_int8
from qlora_dist.engine.core import EngineCore, derive_seed
from qlora_dist.engine.load import load_engine
from qlora_dist.engine.outputs import OptimStepOutput
from qlora_dist.engine.plan import explaining_out_of_memory, plan_training
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import check_installed_packages, open_init_adapter, resolve_training_settings
from qlora_dist.engine.saving import load_engine_state, save_engine_state, save_model
from qlora_dist.engine.tokenizer import inherited_framing, prepare_tokenizer
from qlora_dist.errors import InputError
from qlora_dist.generation.decode import completion_text
from qlora_dist.generation.sampling import Request, sample_seeds
from qlora_dist.losses.custom import (
    NON_FINITE_FIX,
    CustomLossObjective,
    LossFunction,
    UserItem,
    WeightedGroup,
)
from qlora_dist.memory.planner import DataLengths
from qlora_dist.runtime.logs import logging_as_library
from qlora_dist.vision.encoder import ImageSource
from qlora_dist.vision.processor import LazyImageProcessor, load_image_processor

logger = logging.getLogger(__name__)

_DEFAULT_MAX_LENGTH = 2048
_SIZE_OF_PLANNED_IMAGE = 1024
# The start-up check runs on these, and finds in them the chat template's tokens that the base never learned.
_CHECK_TURNS = (
    ("What is 12 plus 30?", "12 plus 30 is 42, since 10 and 30 are 40, and 2 more make 42."),
    ("Name a colour.", "Green is the colour of grass, and of most leaves in summer."),
    ("Where does the sun rise?", "The sun rises in the east, and it sets in the west."),
)

_IS_IN_CALL = ContextVar("is_in_engine_call", default=False)

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class ForwardBackwardOutput:
    """The result of `Engine.forward_backward`."""

    loss: float
    log_probs: list[Any]
    """For each example, a tensor with a value for each token; for a tuple of examples, a list of those."""


@dataclass(frozen=True)
class Sample:
    """One completion from `Engine.sample`."""

    prompt_ids: list[int]
    """The prompt as the model got it."""
    token_ids: list[int]
    """Without the prompt, and with the stop token if one came."""
    log_probs: list[float]
    """The model's own, as `Engine.log_probs` gives them: before `temperature` and `top_p`."""
    text: str
    stopped: bool


class Engine:
    """A model to train by a loop of your own. The keywords are `sft`'s flags for the model, optimizer and layout.

    Under a launcher every rank makes the same calls with the same arguments, and gets the same results. A call that
    raises InputError does so on all ranks, and the engine can go on. `images=True` also loads the vision encoder.
    """

    @staticmethod
    def _collective(method: Callable[Concatenate["Engine", P], T]) -> Callable[Concatenate["Engine", P], T]:
        """Marks a method that all ranks call together. It runs under the watchdog, and keeps the caller's RNG."""

        @functools.wraps(method)
        def call(self: "Engine", /, *args: P.args, **kwargs: P.kwargs) -> T:
            inspect.signature(method).bind(
                self, *args, **kwargs
            )  # A wrong keyword is no failure of the engine.
            if _IS_IN_CALL.get():
                raise InputError(
                    f"{method.__name__} was called inside loss_fn, which runs only on the rank that has the example.",
                    "Call it before forward_backward, and put its result in the examples.",
                )
            with logging_as_library(), _caller_state_kept(self._core.ranks), self._ending_job_on_failure():
                return method(self, *args, **kwargs)

        return call

    def __init__(self, base_model: str | os.PathLike[str], *, images: bool = False, **flags: object) -> None:
        self._loaded: EngineCore | None = None
        self._examples_in_update = self._samplings_in_update = 0
        with logging_as_library():
            settings = parse_engine_flags(base_model, flags)
            parallel = settings.parallel
            self._job = SharedRanks.current or SharedRanks(
                hang_minutes=parallel.hang_minutes, needs_group=parallel.offload
            )
            ranks = self._job.ranks
            try:
                with _caller_state_kept(ranks):
                    self._agree(
                        "Engine",
                        lambda: [
                            {it: value for it, value in settings.to_flat().items() if it not in PATH_FLAGS},
                            images,
                        ],
                    )
                    self._job.context.run(
                        self._load, settings, images or settings.adapter.train_vision, ranks
                    )
            except InputError:
                raise
            except BaseException as error:
                if ranks.world_size > 1:
                    self._job.abort(error)
                raise

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._core.plan.source.tokenizer

    @property
    def step(self) -> int:
        """How many times `optim_step` was called, counting those before a state that was loaded."""
        return self._core.step

    @property
    def rank(self) -> int:
        return self._job.ranks.rank

    @property
    def world_size(self) -> int:
        return self._job.ranks.world_size

    def encode(self, rows: Iterable[Mapping[str, object]]) -> list[dict[str, list[Any]]]:
        """Turns rows of any shape that `sft` reads into examples, with a weight of 1 on what it trains on."""
        with logging_as_library():
            given: list[Any] = rows_of_table(rows, "rows")
            if any(isinstance(row, Mapping) and row.keys() >= {"input_ids", "weights"} for row in given):
                raise InputError(
                    "rows has input_ids and weights, so they are examples already.", "Use them as they are."
                )
            examples = self._pipeline.encode_rows(given)
        return [
            {
                "input_ids": ids.tolist(),
                "weights": [0.0, *(labels[1:] != IGNORE_LABEL).astype(float).tolist()],
            }
            for ids, labels in examples
        ]

    @_collective
    def forward_backward(
        self, examples: Iterable[UserItem], loss_fn: LossFunction | None = None
    ) -> ForwardBackwardOutput:
        """Adds the gradient of -sum(weights * log_probs) or, if it is given, of the sum of loss_fn(log_probs, example).

        Nothing is averaged. A tuple of examples stays together, and `loss_fn` gets a list of tensors and the tuple.
        """
        groups = self._agree_on_examples("forward_backward", examples, has_loss_fn=loss_fn is not None)
        if loss_fn is not None and not callable(loss_fn):
            raise InputError(
                f"loss_fn is a {type(loss_fn).__name__}.", "Give a function of log_probs and an example."
            )
        core, objective = self._core, CustomLossObjective(groups, loss_fn)
        with torch.enable_grad():
            loss = core.forward_backward(objective, groups, ends_update=False).to_dict()["loss"]
        self._examples_in_update += sum(len(group.examples) for group in groups)
        own = {position: it.cpu().numpy() for position, it in objective.log_probs.items()}
        log_probs = _from_all_ranks(core.ranks, own)
        faults = _from_all_ranks(core.ranks, objective.faults) | objective.faults
        if faults or not math.isfinite(loss):
            self._zero_grad()
            fault = faults[min(faults)] if faults else InputError(f"The loss is {loss}.", NON_FINITE_FIX)
            dropped = " The gradient since the last optim_step is dropped, and the weights are as they were."
            raise InputError(fault.cause, fault.fix + dropped) from fault.__cause__
        return ForwardBackwardOutput(
            loss, [it.per_token(torch.tensor(log_probs[it.position])) for it in groups]
        )

    @_collective
    def optim_step(self, learning_rate: float | None = None) -> OptimStepOutput:
        """Clips the gradient, steps the optimizer and clears the gradient. The default rate is the constructor's."""
        core = self._core
        given = core.plan.settings.optimizer.learning_rate if learning_rate is None else learning_rate
        [rate] = self._agree("optim_step", lambda: [check_number("learning_rate", given, 0.0)])
        if not core.backward_calls:
            raise InputError("optim_step has no gradient to step by.", "Call forward_backward first.")
        for group in core.strategy.optimizer.param_groups:
            # torchao's optimizers keep it in a tensor.
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        output = core.optim_step()
        self._examples_in_update = self._samplings_in_update = 0
        if output.skipped:
            scale = (
                f" float16's loss scale is now {core.loss_scale.value:g}."
                if core.loss_scale.is_dynamic
                else ""
            )
            logger.warning(f"Step {core.step} has a non-finite gradient, and is skipped.{scale}")
        return output

    @_collective
    def zero_grad(self) -> None:
        """Drops the gradient since the last step, and takes no step."""
        self._agree("zero_grad", list)
        if self._core.backward_calls:
            self._zero_grad()

    @_collective
    def log_probs(self, examples: Iterable[UserItem], adapter: bool = True) -> list[Any]:
        """Each token's log-probability, with no gradient; 0 where its weight is 0. `adapter=False` asks the base."""
        core = self._core
        groups = self._agree_on_examples("log_probs", examples, needs_weights=False, adapter=adapter)
        if not (adapter or core.plan.meta_model.lora_config):
            raise InputError(
                "A full fine-tune has no adapter to switch off.",
                "Take the base's log_probs before the first step.",
            )
        with contextlib.nullcontext() if adapter else core.adapter_disabled():
            found = core.log_probs(groups, core.ranks.watchdog.tick)
        return [group.per_token(log_probs) for group, log_probs in zip(groups, found, strict=True)]

    @_collective
    def sample(
        self,
        prompts: Iterable[Sequence[int] | Sequence[Mapping[str, object]]],
        num_samples: int = 1,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        seed: int | None = None,
        top_p: float = 1.0,
    ) -> list[list[Sample]]:
        """Samples completions of each prompt, a list of token ids or of messages. A temperature of 0 is greedy.

        With no `seed`, each call draws anew, from the engine's seed and its step.
        """
        core = self._core
        if seed is None:
            seed = derive_seed(core.plan.settings.optimizer.seed, core.step, self._samplings_in_update, 3)
        encoded, count, most_tokens, temperature, top_p, seed = self._agree(
            "sample",
            lambda: [
                [
                    self._encode_prompt(it, f"prompts[{n}]")
                    for n, it in enumerate(as_list(prompts, "prompts"))
                ],
                check_number("num_samples", num_samples, 1),
                check_number("max_new_tokens", max_new_tokens, 1),
                check_number("temperature", temperature, 0.0),
                check_number("top_p", top_p, 0.0, 1.0),
                check_number("seed", seed, 0),
            ],
        )
        self._samplings_in_update += 1
        repeated = [prompt for prompt in encoded for _ in range(count)]
        requests = [
            Request(prompt, most_tokens, temperature, top_p, own_seed)
            for prompt, own_seed in zip(repeated, sample_seeds(seed, repeated), strict=True)
        ]
        samples = [
            Sample(
                list(it.prompt),
                it.token_ids,
                it.log_probs,
                completion_text(self.tokenizer, it),
                it.finish_reason == "stop",
            )
            for it in core.sample(requests, core.ranks.watchdog.tick)
        ]
        return [samples[start : start + count] for start in range(0, len(samples), count)]

    @_collective
    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the adapter, or a full fine-tune's model, for `merge`, `generate` and plain peft."""
        [path] = self._agree("save", lambda: [check_path(folder)])
        save_model(self._core, path, self._prompt_format_to_save())

    @_collective
    def save_state(self, folder: str | os.PathLike[str]) -> None:
        """Writes the trained weights, the optimizer's state and the step, which `load_state` takes on any layout."""
        [path] = self._agree("save_state", lambda: [check_path(folder)])
        if self._core.backward_calls:
            raise InputError(
                "save_state came between forward_backward and optim_step.", "Call optim_step first."
            )
        save_engine_state(self._core, path, self._prompt_format_to_save(), self._samplings_in_update)

    @_collective
    def load_state(self, folder: str | os.PathLike[str]) -> None:
        """Goes on from what `save_state` wrote, or from a run's checkpoint. `step` then says where that was."""
        [path] = self._agree("load_state", lambda: [check_path(folder)])
        self._samplings_in_update = load_engine_state(self._core, path)
        self._examples_in_update = 0

    def close(self) -> None:
        """Frees the model, so that the process can load another. A script needn't call it."""
        if self._loaded and self._job.is_open:
            with logging_as_library():
                self._agree("close", list)
                self._loaded.close()
        self._loaded = None
        gc.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None or self.world_size == 1:
            self.close()  # After an error the other ranks may be anywhere.

    @property
    def _core(self) -> EngineCore:
        if self._loaded is None or not self._job.is_open:
            raise InputError("This engine is closed, or an earlier call has failed.", "Make a new Engine.")
        return self._loaded

    def _load(self, settings: Settings, with_images: bool, ranks: Ranks) -> None:
        check_installed_packages(settings, ranks.world_size)
        init_adapter = open_init_adapter(settings)
        settings, source = resolve_training_settings(settings, init_adapter, ranks)
        max_length = settings.data.max_length or min(source.context_length or math.inf, _DEFAULT_MAX_LENGTH)
        # There is no data yet on which `auto` could try int8.
        settings = settings.replace(
            max_length=max_length, base_matmul=settings.model.base_matmul.replace("auto", "exact")
        )
        with ranks.local_main_first():
            prepare_tokenizer(source, settings, init_adapter)
            inherited = inherited_framing(source, init_adapter)
            processor = load_image_processor(source, source.tokenizer, settings.data.max_image_pixels)
        planner = ModelPlanner.for_training(settings, source, init_adapter, ranks)
        meta_model = planner.build()
        today = ranks.broadcast(datetime.date.today())
        self._pipeline = DataPipeline(
            settings.data,
            source.tokenizer,
            source.context_length,
            source.vocab_size,
            today,
            "sft",
            processor,
            inherited,
        )
        self._settings_format = self._pipeline.prompt_format
        examples = _start_up_examples(self._pipeline)
        largest_image = _largest_image(processor, settings) if with_images else {}
        plan = plan_training(
            settings,
            planner,
            meta_model,
            DataLengths(int(max_length), int(max_length)),
            examples,
            largest_image,
        )
        if processor and with_images:
            plan.images = ImageSource(self._pipeline.images, processor)
        plan.plan_decoding(self._settings_format.stop_token_ids, source.context_length or int(max_length))
        self._limits = TokenLimits(
            plan.meta_model.vocab_size,
            int(max_length),
            self._pipeline.images,
            with_images,
            processor.placeholder_id if processor else None,
        )
        logger.debug(f"All nodes have the base {plan.base_fingerprint}.")
        with ranks.watchdog.expecting_progress(), explaining_out_of_memory(plan):
            self._loaded = load_engine(plan, examples)
            if settings.model.base_matmul == "int8":
                confirm_int8(self._loaded, examples, ranks.watchdog.tick, is_auto=False)

    def _agree(self, call: str, parse: Callable[[], list[Any]]) -> list[Any]:
        """Returns what `parse` makes of a call's arguments, once all ranks have made this call with the same."""
        return self._job.agree(call, parse, fingerprint)

    def _agree_on_examples(
        self, call: str, examples: Iterable[UserItem], needs_weights: bool = True, **others: object
    ) -> list[WeightedGroup]:
        groups: list[WeightedGroup] = []

        def parse() -> list[Any]:
            first = self._examples_in_update
            groups.extend(
                parse_examples(examples, self._limits, needs_weights=needs_weights, first_index=first)
            )
            return [[group.item for group in groups], others]

        self._agree(call, parse)
        return groups

    def _encode_prompt(self, prompt: object, name: str) -> list[int]:
        if isinstance(prompt, str | Mapping | int):
            raise InputError(
                f"{name} is a {type(prompt).__name__}, and prompts is a list of prompts.",
                'Give messages, [{"role": "user", "content": ...}], or a list of token ids for each.',
            )
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            prompt = self._pipeline.encode_prompt(list(prompt), self._settings_format, name)
        ids = self._limits.check_ids(prompt, name)
        self._limits.check_no_placeholder(ids, name)
        if (context := self._core.plan.source.context_length) and len(ids) >= context:
            raise InputError(
                f"{name} has {len(ids):,} tokens, and the model's context is {context:,}.", "Shorten it."
            )
        return ids.tolist()

    def _prompt_format_to_save(self) -> PromptFormat:
        """That of the rows that rank 0 last encoded, without what those few happened to have in common."""
        return PromptFormat.from_json(
            self._core.ranks.broadcast(self._pipeline.prompt_format.to_json()) | {"shared": {}}
        )

    def _zero_grad(self) -> None:
        self._core.zero_grad()
        self._examples_in_update = 0

    @contextlib.contextmanager
    def _ending_job_on_failure(self) -> Iterator[None]:
        """A failure that only this rank may have ends the job, since the others could be inside a collective."""
        core = self._core
        token = _IS_IN_CALL.set(True)
        try:
            with core.ranks.watchdog.expecting_progress(), explaining_out_of_memory(core.plan):
                yield
        except InputError:
            raise
        except BaseException as error:
            if core.ranks.world_size > 1:
                self._job.abort(error)
            elif core.strategy.can_retry_update and not isinstance(error, ModelCheckError):
                # As after an interrupt in a notebook: the weights are whole, and can still be saved.
                logger.warning(
                    "The call was cut short, so the gradient since the last optim_step is dropped."
                )
                self._zero_grad()
            else:
                self._loaded = None
            raise
        finally:
            _IS_IN_CALL.reset(token)


def _start_up_examples(pipeline: DataPipeline) -> list[Example]:
    """A few short conversations, which stand in for the data before there is any."""
    examples, prompt_format = [], pipeline.prompt_format
    for question, answer in _CHECK_TURNS:
        ids = [
            *pipeline.encode_prompt(question, prompt_format, "The start-up check's prompt"),
            *prompt_format.stop_token_ids[:1],
        ]
        ids += pipeline.tokenizer(answer, add_special_tokens=False).input_ids
        examples.append(Example(np.array(ids), np.array(ids)))
    return examples


def _largest_image(processor: LazyImageProcessor | None, settings: Settings) -> dict[int, ImageInfo]:
    """The image that memory is planned for, as a store of one."""
    if processor is None:
        raise InputError(
            f"{settings.model.base_model} is of no family whose images we train on.", "See docs/images.md."
        )
    side = math.isqrt(settings.data.max_image_pixels or _SIZE_OF_PLANNED_IMAGE**2)
    return {-1: ImageInfo(Path(), *processor.token_layout(side, side)[1:])}


def _from_all_ranks(ranks: Ranks, own: Mapping[int, T]) -> dict[int, T]:
    return {key: value for theirs in ranks.gather(own) for key, value in theirs.items()}


@contextlib.contextmanager
def _caller_state_kept(ranks: Ranks) -> Iterator[None]:
    """The engine seeds torch's generators for itself, and needs autograd whatever mode the caller is in."""
    device = ranks.device
    devices = [] if device.is_cpu else [device.torch]
    with torch.random.fork_rng(devices, device_type=device.type), torch.inference_mode(False):
        yield
