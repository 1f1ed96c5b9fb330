"""Settings of the commands that don't train."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from qlora_dist.config.choices import parse_choices
from qlora_dist.config.data import FILE_READING_FLAGS, DatasetSources
from qlora_dist.config.flags import REQUIRED, flag, require_at_least, require_positive
from qlora_dist.config.model import PrequantizedFormat
from qlora_dist.config.settings import CANONICAL_FLAG_NAMES, EvaluationSettings, Settings
from qlora_dist.config.tasks import TaskSettings
from qlora_dist.errors import InputError

_ADAPTER_HELP = "A run's output_dir or remote_dir, one of its checkpoints, or a folder that peft saved."

GgufType = Literal[
    "q2_k", "q3_k_m", "q4_0", "q4_k_s", "q4_k_m", "q5_0", "q5_k_m", "q6_k", "q8_0", "bf16", "f16", "f32"
]
GGUF_TYPES: tuple[str, ...] = get_args(GgufType)
"""From the coarsest on."""

DATASET_PLACEHOLDER = "YOUR_DATA"
"""Stands in the command that `plan` prints, if the data isn't named."""
_MEMORY_SIZE_PATTERN = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([MGT])(i?)B", re.IGNORECASE)

_MAX_SWEEP_TRIALS = 256
_MAX_TRIAL_NAME_LENGTH = 120
_SWEEP_WIDE_FLAGS = """
    grid check config print_config output_dir remote_dir resume resume_from_checkpoint time_limit
    merge push_to_hub hub_model_id eval_metric metric_for_best_model greater_is_better
""".split()  # noqa: SIM905


@dataclass(frozen=True, kw_only=True)
class InspectSettings:
    """Inspect"""

    json: bool = flag(False, "Print one JSON object: the examples' ids and labels, and the summary.")
    limit: int = flag(3, "How many examples, pairs or prompts to show.")
    check: bool = flag(
        False, "Also refuse what training would, as far as that needs no device and no weights."
    )

    def __post_init__(self) -> None:
        require_at_least(self, 0, "limit")


@dataclass(frozen=True, kw_only=True)
class DoctorSettings:
    """Doctor"""

    output_dir: str = flag("output", "Where the run will go.", is_path=True)
    cache_dir: str | None = flag(
        None, "Where tokens will be cached. Default: beside Hugging Face's cache.", is_path=True
    )
    timeout: float = flag(120.0, "Seconds to wait for the other ranks.")
    json: bool = flag(False, "Print one JSON object.")

    def __post_init__(self) -> None:
        require_positive(self, "timeout")


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(TaskSettings):
    """Evaluate"""

    adapter: str | None = flag(
        None,
        f"{_ADAPTER_HELP} It supplies --base_model and the run's template.",
        is_path=True,
        takes_url=True,
    )
    predictions: str | None = flag(
        None,
        "With eval_metric or tasks, write each row with its completion and scores to this new file.",
        is_path=True,
    )
    json: bool = flag(False, "Print one JSON object.")


@dataclass(frozen=True, kw_only=True)
class InferenceModelSettings:
    """Model"""

    adapter: str | None = flag(None, _ADAPTER_HELP, is_path=True, takes_url=True)
    base_model: str | None = flag(
        None, "A base or merged model. Default: the one that the adapter names.", is_path=True
    )
    revision: str | None = flag(None, "Branch, tag or commit on the hub. Default: the adapter's.")
    trust_remote_code: bool = flag(False, "Run the Python code that comes with the model.")
    quantization: Literal["nf4", "fp4", "int8", "none", PrequantizedFormat] | None = flag(
        None, "Default: as the adapter was trained; none for a merged model; nf4 for a base alone."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = flag(
        "auto", "Compute dtype. auto is the run's if the device runs it natively, else the fastest."
    )


@dataclass(frozen=True, kw_only=True)
class GenerateModelSettings(InferenceModelSettings):
    """Model"""

    strategy: Literal["auto", "ddp", "fsdp", "zero3"] = flag(
        "auto",
        "How several ranks hold the model; each completes its share of the prompts. auto is the launcher's, or fsdp.",
    )


@dataclass(frozen=True, kw_only=True)
class PromptSettings:
    """Prompts"""

    prompt: str | None = flag(None, "One prompt, which is put in the run's template.")
    image: list[str] | str | None = flag(None, "The image that --prompt is about, or a list of them.")
    messages: list[dict[str, Any]] | None = flag(None, "One conversation, as a JSON list of messages.")
    dataset: DatasetSources | None = flag(
        None, "Rows to complete, in any form that sft reads. Answers are left out."
    )
    encoding: str | None = flag(None, "Of text files. Default: UTF-8.")
    txt_format: Literal["text", "jsonl", "csv", "tsv"] | None = flag(None, "What a .txt file holds.")
    tsv_quotes: Literal["csv", "text"] | None = flag(None, "Whether a TSV file's quotes enclose cells.")
    column_names: list[str] | str | None = flag(None, "Names for the columns of a table that has no header.")
    record_path: str | None = flag(None, "In nested data, the keys under which the rows stand.")
    roles: list[str] | str | None = flag(
        None, "The role of each speaker, such as client:user,agent:assistant."
    )
    image_folder: str | None = flag(
        None, "Where the paths of its images start. Default: its own folder.", is_path=True
    )
    prompt_column: list[str] | str | None = flag(
        None, "The prompt's column, or a list of them. Default: the run's, or a known one."
    )
    ignore_columns: list[str] | str | None = flag(None, "Columns and keys to leave out, added to the run's.")
    system_prompt: str | None = flag(None, "Default: the run's. null for none.")
    chat_template_kwargs: dict[str, Any] | None = flag(
        None, "Template variables, added to the run's. null for none."
    )
    max_image_pixels: int | None = flag(None, "Scale larger images down to this. Default: the run's.")
    fetch_images: bool = flag(False, "Download the images that are named by a web address.")

    def __post_init__(self) -> None:
        given = [name for name in ("prompt", "messages", "dataset") if getattr(self, name) is not None]
        if len(given) != 1:
            cause = f"--{' and --'.join(given)} are given together." if given else "There is no prompt."
            alone = ' For an image alone, as for a caption, give --prompt "".' * bool(self.image)
            raise InputError(cause, f"Give one of --prompt, --messages and --dataset.{alone}")
        require_at_least(self, 1024, "max_image_pixels")
        if self.image and self.prompt is None:
            raise InputError(
                "--image goes with --prompt.", "In --messages or --dataset, name each image there."
            )
        for name in (*FILE_READING_FLAGS, "prompt_column"):
            if self.dataset is None and getattr(self, name):
                raise InputError(f"--{name} applies only to --dataset.", "Leave it out.")


@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    """Sampling"""

    max_new_tokens: int = flag(512, "The longest completion. The model's context may cut it shorter.")
    temperature: float = flag(0.0, "0 is greedy decoding; above 0, tokens are sampled.")
    top_p: float = flag(1.0, "Sample from the likeliest tokens that together have this probability.")
    seed: int = flag(42, "For sampling.")

    def __post_init__(self) -> None:
        require_at_least(self, 1, "max_new_tokens")
        require_at_least(self, 0, "temperature", "seed")
        require_positive(self, "top_p")
        if self.top_p > 1:
            raise InputError(f"--top_p is {self.top_p}.", "Give a value of at most 1.")
        if self.top_p < 1 and not self.temperature:
            raise InputError("--top_p applies only to sampling.", "Add a --temperature above 0.")


@dataclass(frozen=True, kw_only=True)
class DecodingSettings(SamplingSettings):
    """Completions"""

    num_samples: int = flag(1, "Completions of each prompt.")
    choices: list[str] | str | None = flag(
        None,
        "Answer with the likeliest of this list, of a column's list for each row, or with auto of the run's labels."
        " none generates text. Default: the run's.",
    )
    json_schema: dict[str, Any] | str | None = flag(
        None, "A file with a JSON schema that each completion must fit.", is_path=True
    )
    batch_size: int | None = flag(
        None, "The most completions that a rank decodes together. Default: what memory allows."
    )
    json: bool = flag(False, "Print a JSON line for each completion, as --dataset always does.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 1, "batch_size", "num_samples")
        parse_choices(self.choices)
        if self.num_samples > 1 and not self.temperature:
            raise InputError("Greedy --num_samples would all be the same.", "Add a --temperature above 0.")


@dataclass(frozen=True, kw_only=True)
class OutputSettings:
    """Scores and output"""

    eval_metric: list[str] | str | None = flag(
        None, "Score each completion, as in sft. A function needs no answer in the row.", is_path=True
    )
    keep: Literal["all", "best"] = flag(
        "all", "best keeps each prompt's sample with the highest score, of those that weren't cut off."
    )
    min_score: float | None = flag(None, "Keep only samples with at least this score, by the first metric.")
    output: str | None = flag(
        None, "A .jsonl or .csv file of rows for sft, to write or to go on with.", is_path=True
    )

    def __post_init__(self) -> None:
        if not self.metrics and (self.keep == "best" or self.min_score is not None):
            raise InputError("--keep best and --min_score choose samples by a score.", "Add --eval_metric.")
        if "macro_f1" in self.metrics.values():
            raise InputError("macro_f1 is no score of a single answer.", "`qlora-dist evaluate` measures it.")
        if self.output is not None and Path(self.output).suffix.lower() not in (".jsonl", ".csv"):
            raise InputError(f"--output {self.output} has no known format.", "End it in .jsonl or .csv.")

    @property
    def metrics(self) -> dict[str, str]:
        """Each entry of --eval_metric as it was given, by the metric's name."""
        return EvaluationSettings(eval_metric=self.eval_metric).metrics


GENERATE_SECTIONS = (GenerateModelSettings, PromptSettings, DecodingSettings, OutputSettings)


@dataclass(frozen=True, kw_only=True)
class SavedAdapterSettings:
    """The flags that locate a saved adapter and its base model."""

    adapter: str = flag(REQUIRED, _ADAPTER_HELP, is_path=True, takes_url=True)
    base_model: str | None = flag(
        None, "Hub name or folder. Default: the one that the adapter names.", is_path=True
    )
    revision: str | None = flag(None, "Branch, tag or commit on the hub. Default: the adapter's.")
    trust_remote_code: bool = flag(False, "Run the Python code that comes with the model.")


@dataclass(frozen=True, kw_only=True)
class MergeSettings(SavedAdapterSettings):
    """Merge"""

    output_dir: str = flag(
        REQUIRED, "A new or empty folder. The model appears there once it has been checked.", is_path=True
    )
    merge_base: Literal["dequantized", "original"] = flag(
        "dequantized", "Merge into the base as it was trained against, or as it was before quantising."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = flag(
        "auto",
        "Dtype of the written weights. auto is the base's, or the narrowest wider one that keeps the fine-tune.",
    )
    quantization: Literal["nf4", "fp4", "int8", "none"] | None = flag(
        None, "For an adapter from plain peft: how its base was quantised in training. Default: not at all."
    )


@dataclass(frozen=True, kw_only=True)
class RenameSettings(SavedAdapterSettings):
    """Rename"""

    output_dir: str = flag(REQUIRED, "A new or empty folder, for the copy.", is_path=True)


@dataclass(frozen=True, kw_only=True)
class ExportSettings(SavedAdapterSettings):
    """Export"""

    output_dir: str = flag(
        REQUIRED, "A new or empty folder. The files appear there once they have been checked.", is_path=True
    )
    format: Literal["gguf"] = flag("gguf", "For llama.cpp and Ollama.")
    gguf_type: Literal["auto", GgufType] = flag(
        "auto", "How the file stores its weights. auto is q8_0, or finer if that loses the fine-tune."
    )
    llama_cpp: str | None = flag(
        None, "The folder of llama.cpp's programs, or a built clone. Default: on PATH.", is_path=True
    )
    dataset: DatasetSources | None = flag(
        None, "Rows whose prompts the check uses. Default: the run's, if they are still there."
    )


@dataclass(frozen=True, kw_only=True)
class HardwareSettings:
    """Hardware"""

    gpus: int | None = flag(None, "GPUs in the job, up to 8 on a node. Default: this machine's.")
    gpu_memory: str | None = flag(None, "Of each GPU, such as 24GiB. Default: that of this machine's.")
    gpu_tflops: float | None = flag(
        None, "Each GPU's dense 16-bit rate, for the time. Default: that of common GPUs of its size."
    )
    link_gb_per_s: float | None = flag(
        None, "The rate of a collective among the ranks, as a run logs it, for the time. Default: no limit."
    )
    cpu_ranks: int | None = flag(None, "Plan for this many ranks on one node's CPU instead.")
    host_memory: str | None = flag(
        None, "Of each node, such as 256GiB. Default: this machine's; with gpu_memory, not checked."
    )

    def __post_init__(self) -> None:
        require_at_least(self, 1, "gpus", "cpu_ranks")
        require_positive(self, "gpu_tflops", "link_gb_per_s")
        if self.cpu_ranks and (self.gpus or self.gpu_memory or self.gpu_tflops):
            raise InputError(
                "--cpu_ranks plans for a run without GPUs.", "Remove it, or --gpus and --gpu_memory."
            )
        self.memory_in_bytes("gpu_memory")
        self.memory_in_bytes("host_memory")

    def memory_in_bytes(self, name: str) -> int | None:
        if (text := getattr(self, name)) is None:
            return None
        match = _MEMORY_SIZE_PATTERN.fullmatch(text.strip())
        size = match and int(
            float(match[1]) * (1024 if match[3] else 1000) ** (2 + "MGT".index(match[2].upper()))
        )
        if not size:
            raise InputError(
                f"--{name} can't be {text!r}.", "Give a size with its unit, such as 24GiB or 80GB."
            )
        return size


@dataclass(frozen=True, kw_only=True)
class PlanSettings(HardwareSettings):
    """Plan"""

    json: bool = flag(False, "Print one JSON object.")


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    """Sweep"""

    grid: dict[str, Any] = flag(
        REQUIRED, "Flags with a list of values each: {learning_rate: [1e-4, 3e-4], lora_r: [8, 32]}."
    )
    check: bool = flag(
        False, "Only check each trial's settings and tokenise its data, with no device and no weights."
    )

    def __post_init__(self) -> None:
        if not self.grid:
            raise InputError("--grid is empty.", "Write it like '{learning_rate: [1e-4, 3e-4]}'.")
        for name, values in self.grid.items():
            if name in _SWEEP_WIDE_FLAGS:
                raise InputError(
                    f"--grid varies {name}, which holds for the whole sweep.", f"Give it as --{name}."
                )
            if not (isinstance(values, list) and values):
                raise InputError(
                    f"In --grid, {name} has no list of values.", f"Write {name}: [FIRST, SECOND]."
                )
        if (count := math.prod(map(len, self.grid.values()))) > _MAX_SWEEP_TRIALS:
            raise InputError(
                f"--grid has {count:,} combinations, over the limit of {_MAX_SWEEP_TRIALS}.", "Split it."
            )

    def build_trials(self, settings_at: Callable[[Mapping[str, object]], Settings]) -> list["SweepTrial"]:
        """One trial for each point of the grid. `settings_at` gives the sweep's settings with a point applied."""
        points = [
            dict(zip(self.grid, values, strict=True)) for values in itertools.product(*self.grid.values())
        ]
        trials = [_make_trial(point, settings_at(point)) for point in points]
        names = [trial.name for trial in trials]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"--grid has {repeated} twice.", "Give each value once.")
        return trials


@dataclass(frozen=True)
class SweepTrial:
    """One run of a sweep. Its folder is named by its values, so a larger grid finds the finished ones."""

    name: str
    values: dict[str, object]
    settings: Settings


def _make_trial(point: Mapping[str, object], settings: Settings) -> SweepTrial:
    if settings.run.resume not in ("auto", "never"):
        raise InputError("--resume names one checkpoint, and a sweep has many runs.", "Give auto or never.")
    flat = settings.to_flat()
    named = {CANONICAL_FLAG_NAMES.get(name, name): value for name, value in point.items()}
    values = {name: flat.get(name, value) for name, value in named.items()}
    spelled = ",".join(f"{name}={format_grid_value(value)}" for name, value in sorted(values.items()))
    name = re.sub(r"[^A-Za-z0-9_=,.+-]+", "_", spelled)[:_MAX_TRIAL_NAME_LENGTH]
    if name != spelled:
        name += "-" + hashlib.sha256(spelled.encode(errors="backslashreplace")).hexdigest()[:8]
    run = settings.run
    own_settings = settings.replace(
        output_dir=str(Path(run.output_dir, name)),
        remote_dir=run.remote_dir_for(name),
        run_name=f"{run.run_name}-{name}" if run.run_name else name,
        # Only the best is merged and pushed.
        merge=False,
        push_to_hub=False,
        hub_model_id=None,
    )
    return SweepTrial(name, values, own_settings)


def format_grid_value(value: object) -> str:
    """A flag's value as it stands in a trial's name and in the sweep's table."""
    if isinstance(value, list) and value:
        return "+".join(map(format_grid_value, value))
    return value if isinstance(value, str) else json.dumps(value)
