"""Validates what a user gives `Engine`: flags, examples, numbers and paths; and hashes it, for ranks to compare."""

import dataclasses
import logging
import math
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from qlora_dist.config.distill import DISTILL_FLAGS
from qlora_dist.config.grpo import GRPO_FLAGS
from qlora_dist.config.objective import ObjectiveSettings
from qlora_dist.config.parser import settings_from_keywords
from qlora_dist.config.retain import RETAIN_FLAGS
from qlora_dist.config.settings import CANONICAL_FLAG_NAMES, EvaluationSettings, RunSettings, Settings
from qlora_dist.data.cache import IGNORE_LABEL, Example
from qlora_dist.errors import InputError
from qlora_dist.losses.custom import UserExample, UserItem, WeightedGroup
from qlora_dist.runtime import launch

logger = logging.getLogger(__name__)

# A call may bring any number of examples. The plan allows a rank's micro-batch this many of the longest.
_PLANNED_EXAMPLES_PER_RANK = 8
_FLAGS_OF_A_RUN = {
    *(
        field.name
        for part in (RunSettings, EvaluationSettings, ObjectiveSettings)
        for field in dataclasses.fields(part)
    ),
    *GRPO_FLAGS,
    *DISTILL_FLAGS,
    *RETAIN_FLAGS,
    *("config", "dataset", "eval_dataset", "eval_fraction", "deduplicate", "gradient_accumulation_steps"),
    "choices",
    *("num_epochs", "max_steps", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_epochs"),
}
_EXAMPLE_FIX = 'An example is {"input_ids": [...], "weights": [...]}, as `encode` gives it.'


@dataclass(frozen=True)
class TokenLimits:
    """What the token ids of an example or a prompt may be."""

    vocab_size: int
    max_length: int
    image_keys: Collection[int]
    """The negative ids that stand for the images that the engine has read."""
    has_vision_encoder: bool
    image_placeholder: int | None

    def check_ids(self, given: object, name: str) -> np.ndarray:
        """Returns `given` as an array, or refuses it under `name`."""
        ids = _as_vector(given, name)
        if not len(ids):
            raise InputError(f"{name} is empty.", "Give at least one token.")
        if ids.dtype.kind not in "iu":
            raise InputError(f"{name} holds {ids.dtype} values.", "Token ids are integers.")
        ids = ids.astype(np.int64)
        outside = set(ids[(ids < 0) | (ids >= self.vocab_size)].tolist())
        if unknown := [it for it in outside if it not in self.image_keys]:
            if min(unknown) < -(2**32):
                raise InputError(
                    f"{name} has an image that this engine has not read.", "Encode its row with this engine."
                )
            raise InputError(
                f"{name} holds {min(unknown)}, and the model's token ids go from 0 to {self.vocab_size - 1:,}.",
                "Use `engine.tokenizer`. Don't pad; and mask a token by a weight of 0, not by its id.",
            )
        if outside and not self.has_vision_encoder:
            raise InputError(
                f"{name} has an image, and the vision encoder isn't loaded.", "Give Engine images=True."
            )
        return ids

    def check_no_placeholder(self, context_ids: np.ndarray, name: str) -> None:
        """Refuses a prompt that was tokenised without its image. A sampled token may be anything."""
        if self.image_placeholder is not None and (context_ids == self.image_placeholder).any():
            raise InputError(
                f"{name} has an image's placeholder token, with no image behind it.",
                "Take the ids from `encode` or from a sample's `prompt_ids`, and not from the tokenizer.",
            )


def parse_examples(
    items: Iterable[UserItem], limits: TokenLimits, *, needs_weights: bool, first_index: int = 0
) -> list[WeightedGroup]:
    """Validates a call's items. Their examples are numbered from `first_index`, which seeds their noise."""
    groups = []
    index = first_index
    for position, item in enumerate(as_list(items, "examples")):
        name = f"examples[{position}]"
        if isinstance(item, Mapping):
            parsed = [_parse_example(item, name, limits, needs_weights)]
        elif isinstance(item, list | tuple) and item and all(isinstance(it, Mapping) for it in item):
            parsed = [_parse_example(it, f"{name}[{n}]", limits, needs_weights) for n, it in enumerate(item)]
        else:
            raise InputError(f"{name} is a {type(item).__name__}, and no example.", _EXAMPLE_FIX)
        examples, weights = zip(*parsed, strict=True)
        groups.append(
            WeightedGroup(tuple(range(index, index + len(parsed))), examples, position, weights, item)
        )
        index += len(parsed)
    return groups


def as_list(given: object, name: str) -> list[Any]:
    """The items of an argument that must be several. A string or a mapping, which iterate too, are one."""
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise InputError(f"{name} is a {type(given).__name__}.", "Give a list, even of one.")
    return list(given)


def _parse_example(
    example: UserExample, name: str, limits: TokenLimits, needs_weights: bool
) -> tuple[Example, np.ndarray]:
    for key in ("input_ids", "weights")[: 1 + needs_weights]:
        if key not in example:
            raise InputError(f"{name} has no {key}.", _EXAMPLE_FIX)
    ids = limits.check_ids(example["input_ids"], f'{name}["input_ids"]')
    if len(ids) > limits.max_length:
        raise InputError(
            f"{name} has {len(ids):,} tokens, and memory is planned for {limits.max_length:,}.",
            "Give Engine a larger max_length, or shorten the example.",
        )
    if "attention_mask" in example and not _as_vector(example["attention_mask"], name).all():
        raise InputError(
            f"{name} is padded, by its attention_mask.", "Leave the padding out: examples are packed."
        )
    if "weights" not in example and "labels" in example:
        raise InputError(f"{name} has labels, which aren't read, and no weights.", _EXAMPLE_FIX)
    weights = _as_vector(example.get("weights", ids >= 0), f'{name}["weights"]').astype(np.float32)
    if len(weights) != len(ids):
        raise InputError(
            f"{name} has {len(ids):,} input_ids and {len(weights):,} weights.",
            "Give a weight for each token. weights[i] belongs to input_ids[i]: nothing is shifted.",
        )
    if not np.isfinite(weights).all():
        raise InputError(
            f"{name} has a weight that isn't finite.", "Look for a division by zero, as in an advantage."
        )
    weights[0] = 0  # Nothing predicts the first token.
    limits.check_no_placeholder(ids[weights == 0] if "weights" in example else ids, name)
    if weights[ids < 0].any():
        raise InputError(f"{name} has a weight on an image's token.", "Only text is predicted: set it to 0.")
    return Example(ids, np.where(weights != 0, ids, IGNORE_LABEL)), weights


def _as_vector(given: object, name: str) -> np.ndarray:
    if isinstance(given, Tensor):
        given = given.detach().cpu().tolist()
    try:
        vector = np.asarray(given)
    except (ValueError, TypeError, RuntimeError):
        vector = np.array(None)
    if vector.ndim != 1 or vector.dtype.kind not in "biuf":
        raise InputError(
            f"{name} is not a flat list of numbers.", "Give one sequence, with no batch dimension."
        )
    return vector


def fingerprint(value: object) -> int:
    """A hash of nested data, by which ranks compare their arguments. Any other object counts only by its type."""
    digest = xxhash.xxh3_64()

    def add(part: object) -> None:
        if isinstance(part, Tensor):
            part = part.detach().cpu().tolist()
        elif isinstance(part, np.ndarray | np.generic):
            part = part.tolist()
        if isinstance(part, Mapping):
            part = sorted(part.items(), key=lambda item: str(item[0]))
        if isinstance(part, list | tuple) and not set(map(type, part)) <= {int, float}:
            digest.update(b"[%d" % len(part))
            for inner in part:
                add(inner)
        else:
            is_data = isinstance(part, list | tuple | str | bytes | int | float | None)
            digest.update(ascii(part if is_data else type(part)).encode())

    add(value)
    return digest.intdigest() >> 1


def parse_engine_flags(base_model: str | os.PathLike[str], flags: Mapping[str, object]) -> Settings:
    """A run's settings from the constructor's keywords. Those that only a run could obey are refused."""
    if idle := [name for name in flags if CANONICAL_FLAG_NAMES.get(name, name) in _FLAGS_OF_A_RUN]:
        raise InputError(
            f"Engine doesn't take {', '.join(idle)}.",
            "The data, the schedule, evaluation and saving are your loop's. `qlora_dist.finetune` has them built in.",
        )
    if objects := flags.keys() & {"args", "peft_config"}:
        raise InputError(
            f"Engine doesn't take {min(objects)}.", "Give its fields as keywords, such as lora_r=16."
        )
    defaults = {
        "dataset": "-",
        "global_batch_size": _PLANNED_EXAMPLES_PER_RANK * launch.world_size(),
        "overlong": "drop",  # So that `encode` refuses a long row, and doesn't cut it.
        "router_aux_loss_coef": 0.0,  # The loss is the caller's alone, unless they ask for more.
    }
    keywords = {**flags, "base_model": base_model, "gradient_accumulation_steps": None}
    parsed = settings_from_keywords(keywords, command="Engine", defaults=defaults)
    for note in parsed.notes:
        logger.info(note)
    return parsed.settings


def check_number(name: str, value: object, least: float, most: float = math.inf) -> float:
    """Returns a plain number, which must be an integer if `least` is."""
    number = value.item() if isinstance(value, Tensor | np.generic) and value.ndim == 0 else value
    kinds, kind = (int, "an integer") if isinstance(least, int) else (int | float, "a number")
    if not (isinstance(number, kinds) and math.isfinite(number) and least <= number <= most):
        upper = f" and at most {most:g}" if most < math.inf else ""
        raise InputError(f"{name} is {value!r}.", f"Give {kind} of at least {least:g}{upper}.")
    return type(least)(number)


def check_path(folder: object) -> str:
    if not isinstance(folder, str | os.PathLike) or "://" in str(folder) or not str(folder):
        raise InputError(f"{folder!r} is not the path of a folder.", "Give a local or a mounted one.")
    return str(Path(folder).expanduser())
