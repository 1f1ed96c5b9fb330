"""Settings of `evaluate --tasks`, under the names that lm-evaluation-harness gives them."""

import importlib.util
from collections.abc import Collection
from dataclasses import dataclass

from qlora_dist.config.flags import (
    flag,
    get_flag_fields,
    require_at_least,
    require_positive,
    split_comma_list,
)
from qlora_dist.errors import InputError

_FLAGS_OF_A_DATASET = (
    *("dataset", "eval_dataset", "retain_dataset"),
    *("eval_metric", "max_eval_loss", "choices", "json_schema"),
)


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    """Tasks"""

    tasks: list[str] | str | None = flag(
        None,
        "Tasks, groups or tags of lm-evaluation-harness, such as arc_easy,gsm8k, in place of a data set.",
    )
    include_path: str | None = flag(None, "A folder with the YAML files of your own tasks.", is_path=True)
    num_fewshot: int | None = flag(None, "Solved examples before each question. Default: each task's own.")
    limit: int | float | None = flag(
        None, "Take only each task's first documents: a count, or a share below 1."
    )
    apply_chat_template: bool = flag(False, "Put the tasks' prompts in the run's chat template.")
    fewshot_as_multiturn: bool = flag(True, "In the chat template, give each solved example its own turns.")
    system_instruction: str | None = flag(None, "Text before each task's prompts. The run's own isn't used.")
    compare_base: bool = flag(True, "Also score a fine-tuned model's base on the tasks.")
    confirm_run_unsafe_code: bool = flag(False, "Allow tasks that run the code that the model writes.")

    def __post_init__(self) -> None:
        require_at_least(self, 0, "num_fewshot")
        require_positive(self, "limit")
        if self.tasks is not None and not self.task_names:
            raise InputError("--tasks is empty.", "Name some, as in --tasks arc_easy,gsm8k.")
        for field in get_flag_fields(TaskSettings):
            if self.tasks is None and getattr(self, field.name) != field.default:
                raise InputError(f"--{field.name} applies only to --tasks.", "Remove it, or add --tasks.")

    @property
    def task_names(self) -> list[str]:
        return list(dict.fromkeys(split_comma_list(self.tasks)))

    def check_with(self, given: Collection[str]) -> None:
        """Refuses the other flags that were `given` and would have no effect, and a missing harness."""
        if name := next((it for it in _FLAGS_OF_A_DATASET if it in given), None):
            raise InputError(
                f"--{name} is for a data set, and each of --tasks has its own data and scores.",
                "Run `evaluate` once for each.",
            )
        if "system_prompt" in given:
            raise InputError(
                "--system_prompt frames a data set's rows.", "For tasks, give --system_instruction."
            )
        for name in ("chat_template", "chat_template_kwargs", "drop_system_message"):
            if name in given and not self.apply_chat_template:
                raise InputError(
                    f"--{name} has no effect on plain prompts.", "Add --apply_chat_template true."
                )
        if importlib.util.find_spec("lm_eval") is None:
            raise InputError(
                "--tasks needs lm-evaluation-harness, which isn't installed.",
                "Run `pip install 'qlora-dist[tasks]'`.",
            )
