"""What follows a run as it trains: transformers' callbacks and trackers, the throughput meter and the console."""

import contextlib
import dataclasses
import logging
import math
import os
import statistics
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from tqdm import tqdm
from transformers import (
    IntervalStrategy,
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainerControl,
    TrainerState,
)
from transformers.integrations import (
    get_reporting_integration_callbacks,
)
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback

from qlora_dist.config.grpo import GRPO_FLAGS
from qlora_dist.config.settings import Settings
from qlora_dist.data.batch import count_prefix_tree_tokens
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.optimizer import PassiveTrainingArguments
from qlora_dist.kernels.registry import Kernel
from qlora_dist.losses.base import ExampleGroup
from qlora_dist.memory.sizes import ModelSizes, TeacherSizes, UpdateTokens, count_flops, count_forward_flops
from qlora_dist.runtime import launch
from qlora_dist.runtime.logs import shows_progress_bars
from qlora_dist.training.schedule import Evaluation, Intervals
from qlora_dist.training.updates import Update

logger = logging.getLogger(__name__)

MFU_FIELD = "matrix_rate_share"
_SECONDS_BETWEEN_LINES = 5.0
_TIMED_UPDATES = 200


class RunArguments(PassiveTrainingArguments):
    """The `TrainingArguments` that callbacks get."""

    device: torch.device = torch.device("cpu")
    n_gpu = 0
    world_size = property(lambda _: launch.world_size())
    process_index = property(lambda _: launch.rank())
    local_process_index = property(lambda _: launch.local_rank())
    hyperparameters: Mapping[str, object]

    def to_dict(self) -> dict[str, object]:
        """What trackers record. The other fields keep transformers' defaults, which are untrue of this run."""
        return dict(self.hyperparameters)


def make_run_arguments(
    settings: Settings, intervals: Intervals, warmup: int, folder: Path, device: torch.device
) -> RunArguments:
    """The settings under transformers' names, for the callbacks."""
    optimizer = settings.optimizer
    args = RunArguments.from_settings(
        optimizer,
        lr_scheduler_type=optimizer.lr_scheduler_type,
        lr_scheduler_kwargs=optimizer.lr_scheduler_kwargs,
        warmup_steps=warmup,
        max_steps=intervals.total_steps,
        output_dir=str(folder),
        report_to=settings.run.trackers,
        run_name=settings.run.run_name,
        eval_strategy=IntervalStrategy.STEPS if intervals.evaluates_at_end else IntervalStrategy.NO,
        metric_for_best_model=f"eval_{settings.evaluation.best_metric_name}",
        greater_is_better=settings.evaluation.maximizes_metric,
        # transformers' callback for stopping early warns that without this the best weights are lost.
        load_best_model_at_end=intervals.evaluates_at_end,
    )
    given = ("warmup_steps", "max_steps", "output_dir", "report_to", "run_name")
    # Not the data's settings: a system prompt is no tracker's business.
    args.hyperparameters = {
        **{name: value for name, value in vars(settings.model).items() if name != "has_score_head"},
        **vars(settings.adapter),
        **vars(optimizer),
        **{name: value for name, value in vars(settings.objective).items() if value is not None},
        **{
            name: value
            for name, value in settings.to_flat().items()
            if name in {*GRPO_FLAGS, "lmbda", "retain_weight"}
        },
        **{name: getattr(args, name) for name in given},
        "num_epochs": intervals.total_steps / intervals.steps_per_epoch,
        "global_batch_size": settings.batch.update_size(launch.world_size()),
    }
    args.device = device
    args.n_gpu = int(device.type != "cpu")
    return args


class Callbacks:
    """Sends trackers and other `TrainerCallback`s the events that transformers' trainer would."""

    def __init__(
        self,
        args: RunArguments,
        intervals: Intervals,
        callbacks: Sequence[TrainerCallback],
        model: nn.Module,
        tokenizer: PreTrainedTokenizerBase,
        scheduler: LRScheduler,
    ) -> None:
        self._args = args
        self._steps_per_epoch = intervals.steps_per_epoch
        self.control = TrainerControl()
        self.state = TrainerState(
            max_steps=intervals.total_steps,
            num_train_epochs=-(-intervals.total_steps // intervals.steps_per_epoch),
            is_world_process_zero=args.process_index == 0,
            is_local_process_zero=args.local_process_index == 0,
        )
        callbacks = [*get_reporting_integration_callbacks(args.report_to), *callbacks]
        if "wandb" in args.report_to:
            os.environ.setdefault("WANDB_DIR", args.output_dir)
            callbacks.append(_FinishWandbRun())
        # The handler insists on the default flow at first. Here the run's intervals say when to log and save.
        self._handler = CallbackHandler(
            [DefaultFlowCallback, *callbacks], model, tokenizer, scheduler.optimizer, scheduler
        )
        self._handler.remove_callback(DefaultFlowCallback)
        self.call_event("on_init_end")

    def call_event(self, event: str, *details: object) -> None:
        """Calls the method `event` of every callback."""
        self.control = getattr(self._handler, event)(self._args, self.state, self.control, *details)

    @contextlib.contextmanager
    def training(self, step: int) -> Iterator[None]:
        """Surrounds the loop of updates. The trackers are closed however the block is left."""
        self._set_step(step)
        self.call_event("on_train_begin")
        self.call_event("on_epoch_begin")
        try:
            yield
        finally:
            self.call_event("on_train_end")

    def end_step(self, step: int) -> None:
        self._set_step(step)
        self.call_event("on_step_end")

    def end_epoch_if_due(self) -> None:
        is_last = self.state.global_step == self.state.max_steps
        if is_last or self.state.global_step % self._steps_per_epoch == 0:
            self.call_event("on_epoch_end")
            if not is_last:
                self.call_event("on_epoch_begin")

    def log(self, figures: Mapping[str, float]) -> None:
        logs = {name: value for name, value in figures.items() if name != "step"} | {
            "epoch": self.state.epoch
        }
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self.call_event("on_log", logs)

    def set_best(self, best: Evaluation | None, figure: str) -> None:
        self.state.best_global_step = best and best.step
        self.state.best_metric = best and best.figures[figure]

    def _set_step(self, step: int) -> None:
        self.state.global_step = step
        self.state.epoch = step / self._steps_per_epoch


class _FinishWandbRun(TrainerCallback):
    """Finishes the W&B run. transformers leaves that to the process's end, and would log a second run into it."""

    def __init__(self) -> None:
        import wandb

        self._wandb = wandb
        self._is_ours = wandb.run is None

    def on_train_end(self, *_: object, **__: object) -> None:
        if self._is_ours:
            self._wandb.finish()


@dataclass
class ThroughputMeter:
    """Tokens a second, MFU and the time spent waiting for other ranks, over the updates since the last log line."""

    ranks: Ranks
    sizes: ModelSizes
    matmul_flops: float
    """The rate of one large matmul on a rank's device, as measured. MFU is relative to it."""
    teacher: TeacherSizes | None = None
    _tokens: int = 0
    _flops: float = 0.0
    _seconds: float = 0.0
    _waited: float = 0.0

    def record_update(
        self,
        update: Update,
        seconds: float,
        waited: float,
        *,
        shares_prefixes: bool,
        image_tokens: int = 0,
    ) -> None:
        """Counts only the FLOPs that the result needs: no padding or checkpointing, and a shared prefix once.

        `image_tokens` are those that this rank's vision encoder computed.
        """
        self._tokens += update.tokens
        if update.groups:
            work = _count_tokens(update.groups, shares_prefixes=shares_prefixes)
            work = dataclasses.replace(work, image_tokens=image_tokens * self.ranks.world_size)
            self._flops += count_flops(self.sizes, work)
        for groups in filter(None, update.forward_passes):
            self._flops += count_forward_flops(
                self.sizes, _count_tokens(groups, shares_prefixes=shares_prefixes)
            )
        if self.teacher and update.teacher_examples:
            model, groups = self.teacher.model, [ExampleGroup((0,), (it,)) for it in update.teacher_examples]
            work = _count_tokens(groups, shares_prefixes=Kernel.PREFIX_TREE in model.kernels)
            self._flops += count_forward_flops(model, work)
        self._seconds += seconds
        self._waited += waited

    def pop_metrics(self) -> dict[str, float]:
        """Returns the log line's fields, and starts afresh. All ranks call it."""
        count = self.ranks.world_size
        metrics = {
            "tokens_per_s": self._tokens / self._seconds,
            MFU_FIELD: self._flops / self._seconds / (self.matmul_flops * count),
            "waiting_share": self.ranks.sum(torch.tensor([self._waited / self._seconds])).item() / count,
        }
        self._tokens = 0
        self._flops = self._seconds = self._waited = 0.0
        return metrics


def _count_tokens(groups: Sequence[ExampleGroup], *, shares_prefixes: bool) -> UpdateTokens:
    sequences = [it.input_ids for group in groups for it in group.examples]
    tokens = sum(map(len, sequences))
    distinct = count_prefix_tree_tokens(sequences) if shares_prefixes else tokens
    return UpdateTokens(distinct, sum(group.supervised for group in groups), tokens / len(sequences))


class TimeLeftEstimate:
    """The remaining updates and evaluations, each at their own mean time, so that neither upsets the other's."""

    def __init__(self, intervals: Intervals) -> None:
        self._intervals = intervals
        self._update_seconds: deque[float] = deque(maxlen=_TIMED_UPDATES)
        self._evaluation_seconds = 0.0
        self._is_warm = False

    def record_update(self, seconds: float) -> None:
        # The first update, which may compile kernels, counts only until there is another.
        if len(self._update_seconds) == 1 and not self._is_warm:
            self._update_seconds.clear()
            self._is_warm = True
        self._update_seconds.append(seconds)

    def record_evaluation(self, seconds: float) -> None:
        self._evaluation_seconds = seconds

    def seconds_after(self, step: int) -> float:
        updates = (self._intervals.total_steps - step) * statistics.fmean(self._update_seconds)
        return updates + self._intervals.evaluations_after(step) * self._evaluation_seconds


class ProgressDisplay:
    """The console's progress on rank 0: a bar on a terminal, and plain lines anywhere else."""

    def __init__(self, first_step: int, total_steps: int) -> None:
        self._total_steps = total_steps
        self._last_line = -math.inf
        self._left = self._metrics = ""
        self._bar = tqdm(
            initial=first_step,
            total=total_steps,
            disable=not shows_progress_bars(),
            # The bar is cut at the terminal's width, so what matters most comes first.
            bar_format="{percentage:3.0f}% {n_fmt}/{total_fmt}{postfix} |{bar}|",
            dynamic_ncols=True,
        )

    def advance(self, seconds_left: float) -> None:
        self._left = f"{tqdm.format_interval(seconds_left)} left"
        self._bar.set_postfix_str(self._left + self._metrics, refresh=False)
        self._bar.update()

    def show(self, line: Mapping[str, float]) -> None:
        """Shows a log line of the update that `advance` has just counted."""
        step, now = line["step"], time.monotonic()
        epoch, loss = f"epoch {line['epoch']:.2f}", f"loss {line['loss']:.4f}"
        if "reward" in line:  # A policy's loss stays near 0 however well it learns.
            loss = f"reward {line['reward']:.3f}, {line['completions/mean_length']:.0f} tokens a completion"
        rates = (
            f"lr {line['learning_rate']:.2e}, {line['tokens_per_s']:,.0f} tokens/s, MFU {line[MFU_FIELD]:.0%}"
        )
        self._metrics = f", {loss}, {epoch}, {rates}"
        self._bar.set_postfix_str(self._left + self._metrics)
        is_due = now - self._last_line >= _SECONDS_BETWEEN_LINES or step == self._total_steps
        self._last_line = now if is_due else self._last_line
        waiting = f", {line['waiting_share']:.0%} waiting for other ranks" if line["waiting_share"] else ""
        logger.log(
            logging.INFO if is_due and self._bar.disable else logging.DEBUG,
            f"step {step}/{self._total_steps}, {epoch}: {loss}, grad norm {line['grad_norm']:.3g},"
            f" {rates}{waiting}, {self._left}",
        )

    def __enter__(self) -> "ProgressDisplay":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
