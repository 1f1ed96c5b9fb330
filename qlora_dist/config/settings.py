"""All settings of a run, their flat form with one name for each flag, and the combinations that are refused."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast, get_type_hints

import yaml

from qlora_dist.config.choices import parse_choices
from qlora_dist.config.data import DatasetSources, DataSettings, parse_dataset_specs
from qlora_dist.config.distill import DISTILL_FLAGS, DistillSettings
from qlora_dist.config.flags import (
    ErrorCollector,
    flag,
    get_flag_fields,
    is_url,
    local_path_of,
    parse_duration,
    require_at_least,
    require_positive,
    split_comma_list,
)
from qlora_dist.config.functions import BUILT_IN_METRICS, LABEL_METRICS, PYTHON_CALLABLE_MARKER
from qlora_dist.config.grpo import GRPO_FLAGS, GRPOSettings
from qlora_dist.config.model import STRATEGY_TRAITS, AdapterSettings, ModelSettings, ParallelSettings
from qlora_dist.config.objective import (
    DEFAULT_OBJECTIVE,
    OBJECTIVE_TRAITS,
    ObjectiveSettings,
    flag_applies_to_objective,
    reject_inapplicable_flags,
)
from qlora_dist.config.retain import RETAIN_FLAGS, RETAIN_KL, RetainSettings
from qlora_dist.config.training import (
    BatchSettings,
    OptimizerSettings,
)
from qlora_dist.errors import InputError

IntervalStrategy = Literal["epoch", "steps", "no"]
_IMAGE_FLAGS = ("train_vision", "max_image_pixels", "image_folder", "fetch_images", "box_units")
# With their defaults. A run stores only those of them that it uses.
_FEATURE_FLAGS = {**GRPO_FLAGS, **DISTILL_FLAGS, **RETAIN_FLAGS}
_METRIC_NAMES = (*BUILT_IN_METRICS, *LABEL_METRICS)


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Output, evaluation and checkpoints"""

    output_dir: str = flag("output", "Where the run goes.", may_change=True, is_path=True)
    remote_dir: str | None = flag(
        None,
        "A URL, such as s3://bucket/run, that gets a copy of the run. A fresh machine resumes from it.",
        may_change=True,
        is_path=True,
        takes_url=True,
    )
    resume: str = flag(
        "auto",
        "auto (the newest whole checkpoint in output_dir or remote_dir), never, or a checkpoint's path or URL.",
        aliases=("resume_from_checkpoint",),
        may_change=True,
        is_path=True,
        takes_url=True,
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
    push_to_hub: bool = flag(
        False, "Upload the finished adapter or model, with its model card.", may_change=True
    )
    hub_model_id: str | None = flag(
        None, "The repository to push to. Default: output_dir's name.", may_change=True
    )
    hub_private_repo: bool = flag(True, "false lets the repository be public.", may_change=True)
    report_prompts: int = flag(
        3, "Held-out prompts that report.html shows, completed before and after training.", may_change=True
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
        if self.remote_dir is not None:
            self._check_remote_dir(self.remote_dir)

    def _check_remote_dir(self, url: str) -> None:
        if not is_url(url):
            raise InputError(
                f"--remote_dir {url} is no URL, and as a path it would vanish with this machine.",
                "Write it as s3://bucket/run, gs://bucket/run, az://container/run or file:///mounted/folder.",
            )
        if (path := local_path_of(url)) is not None:
            own, copy = (Path(it).expanduser().resolve() for it in (self.output_dir, path))
            if not path.startswith("/") or own.is_relative_to(copy) or copy.is_relative_to(own):
                raise InputError(
                    f"--remote_dir {url} is no absolute path apart from --output_dir.",
                    "Give a folder on storage that outlives this machine, with three slashes: file:///mounted/folder.",
                )

    def remote_dir_for(self, name: str) -> str | None:
        """The URL of a sweep's trial."""
        return self.remote_dir and f"{self.remote_dir.rstrip('/')}/{name}"

    @property
    def trackers(self) -> list[str]:
        return [name for name in split_comma_list(self.report_to) if name != "none"]

    @property
    def time_limit_seconds(self) -> float | None:
        return None if self.time_limit is None else parse_duration(self.time_limit)


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings:
    """Scores and the best weights"""

    eval_metric: list[str] | str | None = flag(
        None,
        f"Score completions of the held-out rows: {', '.join(_METRIC_NAMES)}, FILE.py:FUNCTION, or a list."
        " --choices adds accuracy and macro_f1.",
        may_change=True,
        is_path=True,
    )
    max_new_tokens: int | None = flag(
        None,
        "The longest completion that is scored. Default: a quarter more than the longest held-out answer, and 8.",
    )
    json_schema: dict[str, Any] | str | None = flag(
        None, "A file with a JSON schema that each scored completion must fit.", may_change=True, is_path=True
    )
    eval_on_start: bool | None = flag(
        None,
        "Also evaluate before the first update. Default: true with eval_metric or choices, and in grpo.",
        may_change=True,
    )
    metric_for_best_model: str | None = flag(
        None,
        "What best/ is chosen by: eval_loss, a source's eval_NAME_loss or a score's name."
        " Default: eval_loss; in grpo, eval_reward.",
    )
    greater_is_better: bool | None = flag(
        None, "Of that metric. Default: true, but for a loss and retain_kl."
    )
    load_best_model_at_end: bool = flag(False, "The run's adapter and merge are the best one, not the last.")
    early_stopping_patience: int | None = flag(None, "Finish after this many evaluations without a new best.")
    has_rewards: bool = False
    """No flag: in grpo the rewards score the held-out completions too."""
    has_choices: bool = False
    """No flag: whether --choices gives the answers, so that none is generated."""

    def __post_init__(self) -> None:
        require_at_least(self, 1, "max_new_tokens", "early_stopping_patience")
        for spec in split_comma_list(self.eval_metric):
            file, _, function = spec.rpartition(":")
            is_function = (file.endswith(".py") or file == PYTHON_CALLABLE_MARKER) and function.isidentifier()
            if spec not in _METRIC_NAMES and not is_function:
                raise InputError(
                    f"--eval_metric {spec} is no known score.",
                    f"Give {', '.join(_METRIC_NAMES)}, or a function of your own as FILE.py:FUNCTION.",
                )
        taken = ["loss", *["reward"] * self.has_rewards]
        named = [spec.rpartition(":")[2] for spec in split_comma_list(self.eval_metric)]
        if len(set(named)) < len(named) or self.metrics.keys() & taken:
            raise InputError(
                f"Two metrics would have one name, among {', '.join(taken)} and {split_comma_list(self.eval_metric)}.",
                f"In --eval_metric, give each score once. Give each function a name of its own, and not `{taken[-1]}`.",
            )
        for name in ("max_new_tokens", "json_schema") if self.has_choices else ():
            if getattr(self, name) is not None:
                raise InputError(
                    f"--{name} is for answers that are generated, and --choices only picks among its own.",
                    "Remove it, or give --choices none.",
                )
        if self.max_new_tokens and not self.scores_completions:
            raise InputError("--max_new_tokens limits the completions that are scored.", "Add --eval_metric.")
        if self.json_schema is not None and self.has_rewards:
            raise InputError(
                "--json_schema would shape only the held-out completions, and not those that grpo trains on.",
                "Remove it, and reward the form that you want.",
            )
        if self.json_schema is not None and not self.metrics:
            raise InputError("--json_schema shapes the completions that are scored.", "Add --eval_metric.")

    @property
    def metrics(self) -> dict[str, str]:
        """Each entry of --eval_metric as it was given, by the metric's name; and those that --choices adds."""
        specs = [*LABEL_METRICS * self.has_choices, *split_comma_list(self.eval_metric)]
        return {spec.rpartition(":")[2]: spec for spec in specs}

    @property
    def scores_completions(self) -> bool:
        return bool(self.metrics) or self.has_rewards

    @property
    def evaluates_on_start(self) -> bool:
        return self.scores_completions if self.eval_on_start is None else self.eval_on_start

    @property
    def best_metric_name(self) -> str:
        """What the best evaluation is chosen by, named without `eval_`."""
        name = self.metric_for_best_model or ("reward" if self.has_rewards else "loss")
        return name if name in self.metrics else name.removeprefix("eval_")

    @property
    def maximizes_metric(self) -> bool:
        given = self.greater_is_better
        return not self.best_metric_name.endswith(("loss", RETAIN_KL)) if given is None else given

    def is_better(self, value: float, than: float) -> bool:
        return value > than if self.maximizes_metric else value < than


def read_json_schema(given: dict[str, Any] | str | None) -> dict[str, Any] | None:
    """The schema that --json_schema gives, as a file or as it is."""
    if not isinstance(given, str):
        return given
    try:
        schema = json.loads(Path(given).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"--json_schema {given[:200]} can't be read as JSON: {getattr(error, 'strerror', error)}.",
            "Give the path of a file that holds a JSON schema.",
        ) from None
    if not isinstance(schema, dict):
        raise InputError(f"{given} holds no JSON object.", 'Give a schema such as {"type": "object"}.')
    return schema


@dataclass(frozen=True)
class Settings:
    """All settings of a run, in sections. Each flag is a field of one section."""

    model: ModelSettings
    data: DataSettings
    adapter: AdapterSettings
    batch: BatchSettings
    optimizer: OptimizerSettings
    parallel: ParallelSettings
    run: RunSettings
    evaluation: EvaluationSettings
    objective: ObjectiveSettings
    grpo: GRPOSettings
    distill: DistillSettings
    retain: RetainSettings

    def __post_init__(self) -> None:
        given = vars(self.grpo) | vars(self.distill) | vars(self.retain)
        changed = {name: given[name] for name, default in _FEATURE_FLAGS.items() if given[name] != default}
        reject_inapplicable_flags(self.objective.objective, changed)
        self._check_grpo_flags()
        self._refuse_remote_dir_as_data()
        self._check_reward_flags()
        self.objective.reject_inapplicable_data_flags(self.data, self.optimizer.neftune_noise_alpha)
        if self.adapter.is_full_finetune and self.model.quantization != "none":
            raise InputError(
                f"--lora_r 0 trains every weight, but {self.model.quantization} weights can't be trained.",
                "Use --quantization none; or a rank above 0, which trains an adapter instead.",
            )
        if self.parallel.offload_activations is True and self.batch.gradient_checkpointing is False:
            raise InputError(
                "--offload_activations keeps only the blocks' inputs, and --gradient_checkpointing is false.",
                "Remove one of them. Either way it is the same run.",
            )
        model, is_full = self.model, self.adapter.is_full_finetune
        if not is_full and (model.freeze_embeddings or model.quantized_training != "none"):
            flag = "freeze_embeddings" if model.freeze_embeddings else "quantized_training"
            raise InputError(
                f"--{flag} is for a full fine-tune.",
                f"Remove --{flag}; or add --lora_r 0, which trains every weight instead of an adapter.",
            )
        if is_full and self.run.merge:
            raise InputError(
                "--lora_r 0 saves a whole model, so there is nothing to merge.", "Remove --merge."
            )
        if model.freeze_embeddings and model.named_tokens:
            raise InputError(
                "--freeze_embeddings and --train_tokens contradict each other.", "Remove one of them."
            )
        if self.adapter.use_dora and model.quantization in ("int4", "nvfp4"):
            raise InputError(
                f"DoRA isn't available on a base that is held in {model.quantization}.",
                "Use --quantization none, which keeps its values in more memory; or train plain LoRA.",
            )
        if self.adapter.use_dora and model.quantization == "int8":
            raise InputError(
                "DoRA isn't available on an int8 base.",
                "Use --quantization nf4 or none, which changes the base that is trained on; or train plain LoRA.",
            )

    @property
    def data_sources(self) -> dict[str, DatasetSources]:
        """The value of each flag that names data."""
        flags = vars(self.data) | vars(self.retain)
        return {name: flags[name] for name in ("dataset", "eval_dataset", "retain_dataset") if flags[name]}

    def _refuse_remote_dir_as_data(self) -> None:
        url = (self.run.remote_dir or "").rstrip("/")
        for name, sources in self.data_sources.items() if url else ():
            if any(it.path.rstrip("/") == url for it in parse_dataset_specs(sources, name)):
                raise InputError(
                    f"--remote_dir is also --{name}, so the run's files would be read as data.",
                    f"Give the run a folder of its own, such as {url}/run-1.",
                )

    def _check_grpo_flags(self) -> None:
        if not self.objective.has_rewards:
            return
        if self.objective.beta and self.adapter.is_full_finetune:
            raise InputError(
                "--beta needs a reference, which is the adapter switched off, and --lora_r 0 has no adapter.",
                "Remove --beta, as most recipes do; or train an adapter.",
            )
        if self.run.max_eval_loss is not None:
            raise InputError(
                "--max_eval_loss has no meaning for grpo, whose loss says nothing of the model.",
                "Remove it, and read `reward` among the eval_metrics of result.json.",
            )

    def _check_reward_flags(self) -> None:
        given = self.to_flat() if self.objective.traits.has_score_head else {}
        if given.get("eval_metric"):
            raise InputError(
                "--eval_metric scores completions, and a reward model writes none.",
                "Remove it: each evaluation has the accuracy and the margin of the held-out pairs.",
            )
        if name := next(filter(given.get, _IMAGE_FLAGS), None):
            raise InputError(
                f"--{name} has no meaning for reward, whose model reads text alone.", "Remove it."
            )

    @classmethod
    def from_flat(cls, values: Mapping[str, object]) -> "Settings":
        """Build the settings from a value for each flag, with the defaults that depend on other flags."""
        if values.get("lora_r") == 0:
            values = {"quantization": "none", **values}
        values = {**values, "has_choices": bool(parse_choices(cast(Any, values.get("choices"))))}
        traits = OBJECTIVE_TRAITS[str(values.get("objective", DEFAULT_OBJECTIVE))]
        values |= {"has_rewards": traits.has_rewards, "has_score_head": traits.has_score_head}
        values.setdefault("learning_rate", traits.learning_rates[values.get("lora_r") == 0])
        if traits.has_rewards:
            # Too few are refused by their own section.
            values["completions_per_prompt"] = (
                values.get("num_generations", GRPOSettings.num_generations) or 1
            )
        return cls(
            **{name: build_settings_section(section, values) for name, section in SETTINGS_SECTIONS.items()}
        )

    def to_flat(self) -> dict[str, Any]:
        """Each flag's value. Those of grpo, of distill and of a retained set are left out of any other run."""
        objective, idle = self.objective.objective, () if self.retain.retain_dataset else RETAIN_FLAGS
        values = {
            name: value
            for section in SETTINGS_SECTIONS
            for name, value in vars(getattr(self, section)).items()
            if name not in _FEATURE_FLAGS or flag_applies_to_objective(name, objective)
        }
        return {name: value for name, value in values.items() if name in FLAG_FIELDS and name not in idle}

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_flat(), sort_keys=False, allow_unicode=True)

    def replace(self, **changes: object) -> "Settings":
        return Settings.from_flat({**self.to_flat(), "rules": self.data.rules, **changes})

    def fixed_on_resume(self) -> dict[str, Any]:
        """The settings that a resumed run may not change."""
        return {
            name: value
            for name, value in self.to_flat().items()
            if not FLAG_FIELDS[name].metadata["may_change"]
        }


SETTINGS_SECTIONS: dict[str, Any] = get_type_hints(Settings)
FLAG_FIELDS = {
    field.name: field for section in SETTINGS_SECTIONS.values() for field in get_flag_fields(section)
}
PATH_FLAGS = {name for name, field in FLAG_FIELDS.items() if field.metadata.get("is_path")}
CANONICAL_FLAG_NAMES = {
    name: field.name for field in FLAG_FIELDS.values() for name in (field.name, *field.metadata["aliases"])
}
"""Each flag, by any of its names."""


def build_settings_section(section: type, values: Mapping[str, object]) -> Any:
    """Make one settings class from those of the flat `values` that are its own."""
    fields = dataclasses.fields(section)
    for field in fields:
        if field.default is dataclasses.MISSING and field.name not in values:
            raise InputError(f"--{field.name} is missing.", f"Add --{field.name}: {field.metadata['help']}")
    return section(**{field.name: values[field.name] for field in fields if field.name in values})


def check_strategy_support(settings: Settings, strategy: str) -> None:
    """Refuse, in one message, every setting that `strategy` doesn't support."""
    faults = ErrorCollector()
    for fault in _find_strategy_conflicts(settings, strategy):
        faults.add(fault)
    faults.raise_any()


def _find_strategy_conflicts(settings: Settings, strategy: str) -> Iterator[InputError]:
    optim, adapter = settings.optimizer, settings.adapter
    engine = STRATEGY_TRAITS[strategy].engine
    if engine == "deepspeed" and not optim.is_elementwise:
        yield InputError(
            f"ZeRO cuts the optimizer's state into flat pieces, which {optim.optim} can't be saved from.",
            "Use --strategy fsdp; or --optim adamw_torch_fused, another optimizer, which changes the result.",
        )
    if engine == "fsdp1" and (optim.needs_whole_tensors or optim.is_low_bit):
        yield InputError(f"{optim.optim} doesn't work on fsdp1's flat pieces.", "Use --strategy fsdp.")
    if engine == "fsdp2" and adapter.is_full_finetune and optim.needs_whole_tensors:
        yield InputError(
            f"{optim.optim} can't step the sharded weights of a full fine-tune under FSDP2.",
            "Use --strategy ddp; or --optim adamw_torch_8bit or adamw_torch_fused, which changes the result.",
        )
    if settings.model.quantized_training == "int8_weights" and engine != "none":
        yield InputError(
            f"int8_weights keeps no float master that {strategy} could shard.",
            "Use --strategy ddp; or --quantized_training int8_mixed, which changes the result.",
        )
    if engine == "fsdp1":
        extras = {
            "use_dora": adapter.use_dora,
            "train_vision": adapter.train_vision,
            "lora_modules_to_save": adapter.lora_modules_to_save,
            "freeze_embeddings": settings.model.freeze_embeddings,
            "offload": settings.parallel.offload,
            "compile": settings.model.compile,
        }
        for extra in (name for name, is_on in extras.items() if is_on):
            yield InputError(f"fsdp1 doesn't take --{extra}.", "Use --strategy fsdp, which is FSDP2.")
