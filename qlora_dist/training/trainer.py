"""TRL's trainer, for its optimizers, schedules, callbacks and trackers. Each override hands over to the run.

To it the rest of the run is one epoch, and each item of its data loader is one whole update.
"""

from collections.abc import Callable
from typing import Any

import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import PrinterCallback
from trl import SFTTrainer

from qlora_dist.training.arguments import TrainerArguments
from qlora_dist.training.callbacks import FinishWandbRun, FollowRun
from qlora_dist.training.run import Run


class QLoRATrainer(SFTTrainer):
    run: Run
    control: Any

    def __init__(self, model: Any, arguments: TrainerArguments, tokenizer: Any) -> None:
        # TRL insists on a data set. The examples come from the run's schedule.
        unused = Dataset.from_dict({"input_ids": [[0]]})
        super().__init__(
            model,
            arguments.config,
            optimizer_cls_and_kwargs=arguments.optimizer,
            data_collator=list,
            train_dataset=unused,
            processing_class=tokenizer,
        )
        self.remove_callback(PrinterCallback)
        if "wandb" in self.args.report_to:
            self.add_callback(FinishWandbRun())

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """The strategy places each tensor as it is loaded."""

    def make_optimizer(self) -> torch.optim.Optimizer:
        """Call it once the model is sharded."""
        optimizer = self.create_optimizer()
        # DeepSpeed can't partition an empty group.
        optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]
        return optimizer

    def attach(self, run: Run) -> None:
        self.run, optimizer = run, run.engine.strategy.optimizer
        self.create_scheduler(run.cadence.total_steps, optimizer)
        if run.progress.step:
            # Each of our schedules is a function of the step alone.
            self.lr_scheduler.last_epoch = run.progress.step - 1
            self.lr_scheduler.step()
        self.optimizer = _FinishUpdate(optimizer, run.finish_update)
        self.callback_handler.optimizer, self.callback_handler.lr_scheduler = optimizer, self.lr_scheduler
        self.display = FollowRun(run)
        self.add_callback(self.display)

    def get_train_dataloader(self) -> DataLoader[Any]:
        steps: Any = range(self.run.progress.step, self.run.cadence.total_steps)
        return DataLoader(steps, batch_size=None, collate_fn=lambda step: {"step": step})

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any
    ) -> Any:
        """The strategy has wrapped the model already."""
        return self.model, train_dataloader

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        self.run.accumulate()
        return torch.zeros(())

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> None:
        """The strategy measures and clips the gradient as it finishes the update."""

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs = self.run.log_update(logs["learning_rate"])
            self.display.show(logs)
            del logs["step"]
        elif "train_loss" in logs:
            logs = {"train_loss": self.run.progress.mean_loss or 0.0, "train_runtime": logs["train_runtime"]}
        super().log(logs, start_time)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        metrics = {"eval_loss": self.run.evaluate()}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.run.save()

    def end_early(self) -> None:
        """Let the bar and the trackers close after `train` was left by an exception."""
        if self.is_in_train:
            self.callback_handler.on_train_end(self.args, self.state, self.control)


class _FinishUpdate:
    """Stands where the trainer expects an optimizer, so that its step becomes the strategy's."""

    def __init__(self, optimizer: torch.optim.Optimizer, step: Callable[[], None]) -> None:
        self.param_groups, self.step = optimizer.param_groups, step
