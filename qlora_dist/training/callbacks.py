"""What follows a run as it trains: transformers' callbacks and trackers, the throughput meter and the console."""

import contextlib
import logging
import os
import time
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
    TrainingArguments,
)
from transformers.integrations import (
    get_available_reporting_integrations,
    get_reporting_integration_callbacks,
)
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback
from transformers.training_args import OptimizerNames

from qlora_dist.config.settings import Settings
from qlora_dist.data.batch import count_prefix_tree_tokens
from qlora_dist.data.cache import TokenizedDataset
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.errors import InputError
from qlora_dist.memory.sizes import ModelSizes, UpdateTokens, count_flops
from qlora_dist.runtime import launch
from qlora_dist.runtime.logs import shows_progress_bars
from qlora_dist.training.intervals import Evaluation, Intervals

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5.0


class RunArguments(TrainingArguments):
    """Only a record. transformers' own would also set up accelerate and DeepSpeed from the launcher's variables."""

    def __post_init__(self) -> None:
        pass

    device: torch.device = torch.device("cpu")
    n_gpu = 0
    world_size = property(lambda _: launch.world_size())
    process_index = property(lambda _: launch.rank())
    local_process_index = property(lambda _: launch.local_rank())
    hyperparameters: Mapping[str, object]

    def to_dict(self) -> dict[str, object]:
        """What trackers record. The other fields keep transformers' defaults, which are untrue of this run."""
        return dict(self.hyperparameters)


def describe_run(
    settings: Settings, intervals: Intervals, warmup: int, folder: Path, device: torch.device
) -> RunArguments:
    """The settings under transformers' names, for its table of optimizers and for the callbacks."""
    optimizer = settings.optimizer
    same = (
        "learning_rate",
        "weight_decay",
        "adam_beta1",
        "adam_beta2",
        "adam_epsilon",
        "max_grad_norm",
        "seed",
    )
    args = RunArguments(
        **{name: getattr(optimizer, name) for name in (*same, "lr_scheduler_type", "lr_scheduler_kwargs")},
        optim=OptimizerNames(optimizer.optim),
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
        **vars(settings.model),
        **vars(settings.adapter),
        **vars(optimizer),
        **{name: value for name, value in vars(settings.objective).items() if value is not None},
        **{name: getattr(args, name) for name in given},
        "num_epochs": intervals.total_steps / intervals.steps_per_epoch,
        "global_batch_size": settings.batch.update_size(launch.world_size()),
    }
    args.device = device
    args.n_gpu = int(device.type != "cpu")
    return args


def refuse_missing_trackers(names: Sequence[str]) -> None:
    installed = get_available_reporting_integrations() if names else []
    if missing := [name for name in names if name not in installed]:
        raise InputError(
            f"--report_to {missing[0]} is not an installed tracker (installed: {', '.join(installed) or 'none'}).",
            "Check the name, and install its package, such as tensorboard, wandb or mlflow.",
        )


class Callbacks:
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
        # The handler insists on the default flow at first. Here the run's cadence says when to log and save.
        self._handler = CallbackHandler(
            [DefaultFlowCallback, *callbacks], model, tokenizer, scheduler.optimizer, scheduler
        )
        self._handler.remove_callback(DefaultFlowCallback)
        self.send("on_init_end")

    def send(self, event: str, *details: object) -> None:
        """Call the method `event` of every callback."""
        self.control = getattr(self._handler, event)(self._args, self.state, self.control, *details)

    @contextlib.contextmanager
    def training(self, step: int) -> Iterator[None]:
        """The trackers are closed however the block is left."""
        self._reach(step)
        self.send("on_train_begin")
        self.send("on_epoch_begin")
        try:
            yield
        finally:
            self.send("on_train_end")

    def end_step(self, step: int) -> None:
        self._reach(step)
        self.send("on_step_end")

    def end_epoch_if_due(self) -> None:
        is_last = self.state.global_step == self.state.max_steps
        if is_last or self.state.global_step % self._steps_per_epoch == 0:
            self.send("on_epoch_end")
            if not is_last:
                self.send("on_epoch_begin")

    def log(self, figures: Mapping[str, float]) -> None:
        logs = {name: value for name, value in figures.items() if name != "step"} | {
            "epoch": self.state.epoch
        }
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self.send("on_log", logs)

    def note_best(self, best: Evaluation | None, figure: str) -> None:
        self.state.best_global_step = best and best.step
        self.state.best_metric = best and best.figures[figure]

    def _reach(self, step: int) -> None:
        self.state.global_step = step
        self.state.epoch = step / self._steps_per_epoch


class _FinishWandbRun(TrainerCallback):
    """transformers leaves that to the end of the process, so a second run in it would be logged into the first."""

    def __init__(self) -> None:
        import wandb

        self._wandb = wandb
        self._is_ours = wandb.run is None

    def on_train_end(self, *_: object, **__: object) -> None:
        if self._is_ours:
            self._wandb.finish()


@dataclass
class ThroughputMeter:
    ranks: Ranks
    sizes: ModelSizes
    matrix_rate: float
    _tokens: int = 0
    _operations: float = 0.0
    _seconds: float = 0.0
    _waited: float = 0.0

    def count(
        self,
        store: TokenizedDataset,
        indices: Sequence[int],
        seconds: float,
        waited: float,
        *,
        shares: bool,
        image_tokens: int = 0,
    ) -> None:
        """Only what the result needs is counted: no padding or recomputing and, if it `shares`, each prefix once.

        `image_tokens` are those that this rank's tower computed.
        """
        tokens = int(store.lengths[indices].sum())
        computed = (
            count_prefix_tree_tokens([store[index].input_ids for index in indices]) if shares else tokens
        )
        work = UpdateTokens(
            computed,
            int(store.supervised[indices].sum()),
            tokens / len(indices),
            image_tokens=image_tokens * self.ranks.world_size,
        )
        self._tokens += tokens
        self._operations += count_flops(self.sizes, work)
        self._seconds += seconds
        self._waited += waited

    def take_figures(self) -> tuple[float, dict[str, float]]:
        """Tokens a second, and two shares. All ranks call it."""
        count = self.ranks.world_size
        tokens_per_s = self._tokens / self._seconds
        shares = {
            "matrix_rate_share": self._operations / self._seconds / (self.matrix_rate * count),
            "waiting_share": self.ranks.sum(torch.tensor([self._waited / self._seconds])).item() / count,
        }
        self._tokens = 0
        self._operations = self._seconds = self._waited = 0.0
        return tokens_per_s, shares


class ProgressDisplay:
    def __init__(self, first_step: int, total_steps: int) -> None:
        self._first_step, self._total_steps = first_step, total_steps
        self._started = time.monotonic()
        self._last_line = -_SECONDS_BETWEEN_LINES
        self._bar = tqdm(
            initial=first_step,
            total=total_steps,
            disable=not shows_progress_bars(),
            bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}, {remaining} left",
            dynamic_ncols=True,
        )

    def advance(self) -> None:
        self._bar.update()

    def show(self, line: Mapping[str, float]) -> None:
        step, elapsed = line["step"], time.monotonic() - self._started
        figures = f"loss {line['loss']:.4f}, {line['tokens_per_s']:,.0f} tokens/s"
        self._bar.set_postfix_str(figures)
        is_due = elapsed - self._last_line >= _SECONDS_BETWEEN_LINES or step == self._total_steps
        self._last_line = elapsed if is_due else self._last_line
        left = tqdm.format_interval(elapsed / (step - self._first_step) * (self._total_steps - step))
        shares = f"{line['matrix_rate_share']:.0%} of the matrix rate"
        shares += f", {line['waiting_share']:.0%} waiting for other ranks" if line["waiting_share"] else ""
        logger.log(
            logging.INFO if is_due and self._bar.disable else logging.DEBUG,
            f"step {step}/{self._total_steps}: {figures}, gradient norm {line['grad_norm']:.3g}, {shares}, {left} left",
        )

    def __enter__(self) -> "ProgressDisplay":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
