"""The trainer's callbacks: when to log, evaluate and save, and what to close at the end."""

from typing import Any

from transformers import TrainerCallback

from qlora_dist.reporting.console import ProgressDisplay
from qlora_dist.training.run import Run


class FollowRun(TrainerCallback):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._display: ProgressDisplay | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._run.start_clock()
        self._follow(state)
        self._display = ProgressDisplay(self._run.progress.step, self._run.cadence.total_steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run = self._run
        self._follow(state)
        control.should_log = run.cadence.logs(run.progress.step)
        control.should_evaluate = run.evaluation_is_due
        control.should_save = run.save_is_due
        if self._display:
            self._display.advance()

    def show(self, line: dict[str, Any]) -> None:
        if self._display:
            self._display.show(line)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._display:
            self._display.close()

    def _follow(self, state: Any) -> None:
        state.global_step = self._run.progress.step
        state.epoch = self._run.progress.step / self._run.cadence.steps_per_epoch


class FinishWandbRun(TrainerCallback):
    """transformers leaves that to the end of the process, so a second run in it would be logged into the first."""

    def __init__(self) -> None:
        import wandb

        self._wandb, self._is_ours = wandb, wandb.run is None

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._is_ours:
            self._wandb.finish()
