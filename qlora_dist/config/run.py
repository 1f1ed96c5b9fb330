"""Settings of the run around the updates: where it writes, and when it logs, evaluates, saves and stops."""

import re
from dataclasses import dataclass
from typing import Literal

from qlora_dist.config.fields import as_names, flag, require_at_least, require_positive
from qlora_dist.errors import InputError

IntervalStrategy = Literal["epoch", "steps", "no"]


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Output, evaluation and checkpoints"""

    output_dir: str = flag("output", "Where the run goes.", may_change=True, is_path=True)
    resume: str = flag(
        "auto",
        "auto (the newest whole checkpoint in output_dir), never, or a checkpoint's path.",
        aliases=("resume_from_checkpoint",),
        may_change=True,
        is_path=True,
    )
    extend: bool = flag(
        False,
        "Let a run go on to a larger num_epochs, max_steps or early_stopping_patience.",
        may_change=True,
    )
    logging_steps: float = flag(1, "Updates between lines of metrics.", may_change=True)
    eval_strategy: IntervalStrategy | None = flag(
        None,
        "When to evaluate; unless no, also at the end. Default: steps if eval_steps is given, else epoch.",
        aliases=("evaluation_strategy",),
        may_change=True,
    )
    eval_steps: float | None = flag(
        None, "Updates between evaluations or, below 1, their share of the run.", may_change=True
    )
    max_eval_loss: float | None = flag(None, "Fail the run when the final eval loss is above this.")
    save_strategy: IntervalStrategy | None = flag(
        None, "When to write checkpoints. Default: steps if save_steps is given, else epoch.", may_change=True
    )
    save_steps: float | None = flag(
        None, "Updates between checkpoints or, below 1, their share of the run.", may_change=True
    )
    save_minutes: float = flag(15.0, "Save at least this often, unless save_strategy is no.", may_change=True)
    save_total_limit: int = flag(2, "Checkpoints to keep. 0 keeps all.", may_change=True)
    save_only_model: bool = flag(
        False, "Leave the optimizer's state out of checkpoints, which then can't be resumed.", may_change=True
    )
    time_limit: str | None = flag(
        None,
        "Stop and save before this much time has passed: 90m, 12h, or Slurm's forms. Default: Slurm's limit.",
        may_change=True,
    )
    merge: bool = flag(False, "Also write the merged model to merged/.", may_change=True)
    push_to_hub: bool = flag(False, "Upload the finished adapter or model, with its card.", may_change=True)
    hub_model_id: str | None = flag(
        None, "The repository to push to. Default: output_dir's name.", may_change=True
    )
    hub_private_repo: bool = flag(True, "false lets the repository be public.", may_change=True)
    report_prompts: int = flag(
        3, "Held-out prompts that report.html shows, answered before and after training.", may_change=True
    )
    report_to: list[str] | str = flag("none", "Trackers, such as tensorboard or wandb.", may_change=True)
    run_name: str | None = flag(None, "The run's name in the trackers.", may_change=True)

    def __post_init__(self) -> None:
        require_positive(self, "logging_steps", "eval_steps", "save_steps", "save_minutes")
        require_at_least(self, 0, "save_total_limit", "max_eval_loss", "report_prompts")
        if self.hub_model_id is not None and not self.push_to_hub:
            raise InputError("--hub_model_id would be ignored.", "Add --push_to_hub true, or remove it.")
        for name in ("logging_steps", "eval_steps", "save_steps"):
            steps = getattr(self, name)
            if steps is not None and steps > 1 and steps % 1:
                raise InputError(f"--{name} is {steps}.", "Give a whole number, or a share below 1.")
        for kind in ("eval", "save"):
            strategy, steps = getattr(self, f"{kind}_strategy"), getattr(self, f"{kind}_steps")
            if strategy == "steps" and steps is None:
                raise InputError(f"--{kind}_strategy steps needs --{kind}_steps.", f"Add --{kind}_steps.")
            if strategy in ("epoch", "no") and steps is not None:
                raise InputError(
                    f"--{kind}_steps would be ignored with --{kind}_strategy {strategy}.",
                    f"Use --{kind}_strategy steps, or remove --{kind}_steps.",
                )
        if self.time_limit is not None:
            parse_duration(self.time_limit)

    @property
    def trackers(self) -> list[str]:
        return [name for name in as_names(self.report_to) if name != "none"]

    @property
    def time_limit_seconds(self) -> float | None:
        return None if self.time_limit is None else parse_duration(self.time_limit)


def parse_duration(text: str) -> float:
    """Seconds in `1h30m` and the like, or in one of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M, D-H:M:S."""
    units = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    number = r"\d+(?:\.\d+)?"
    text = text.strip().lower()
    seconds = 0.0
    if re.fullmatch(rf"(?:{number} ?[dhms] ?)+", text):
        seconds = sum(float(count) * units[unit] for count, unit in re.findall(rf"({number}) ?(\w)", text))
    elif re.fullmatch(rf"(?:\d+-)?{number}(?::\d+){{0,2}}", text):
        counts = re.split("[-:]", text)
        order = "dhms" if "-" in text else "hms" if len(counts) == 3 else "ms"
        seconds = sum(float(count) * units[unit] for count, unit in zip(counts, order, strict=False))
    if seconds <= 0:
        raise InputError(
            f"--time_limit {text} is not a length of time.",
            "Write it as 45s, 90m, 12h, 1-12:00:00 or minutes.",
        )
    return seconds
