"""A point of the grid as a run. Its folder is named by its values, so a larger grid finds the finished ones."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from qlora_dist.config.settings import OWN_NAMES, Settings
from qlora_dist.errors import InputError

_LONGEST_NAME = 120


@dataclass(frozen=True)
class Trial:
    name: str
    values: dict[str, object]
    settings: Settings


def make_trial(point: Mapping[str, object], settings: Settings) -> Trial:
    """`settings` are the sweep's, with `point` applied."""
    if settings.run.resume not in ("auto", "never"):
        raise InputError("--resume names one checkpoint, and a sweep has many runs.", "Give auto or never.")
    flat = settings.to_flat()
    named = {OWN_NAMES.get(name, name): value for name, value in point.items()}
    values = {name: flat.get(name, value) for name, value in named.items()}
    spelled = ",".join(f"{name}={spell(value)}" for name, value in sorted(values.items()))
    name = re.sub(r"[^A-Za-z0-9_=,.+-]+", "_", spelled)[:_LONGEST_NAME]
    if name != spelled:
        name += "-" + hashlib.sha256(spelled.encode(errors="backslashreplace")).hexdigest()[:8]
    run = settings.run
    own_settings = settings.replace(
        output_dir=str(Path(run.output_dir, name)),
        run_name=f"{run.run_name}-{name}" if run.run_name else name,
        # Only the best is merged and pushed.
        merge=False,
        push_to_hub=False,
        hub_model_id=None,
    )
    return Trial(name, values, own_settings)


def spell(value: object) -> str:
    if isinstance(value, list) and value:
        return "+".join(map(spell, value))
    return value if isinstance(value, str) else json.dumps(value)


def refuse_repeats(trials: Sequence[Trial]) -> None:
    names = [trial.name for trial in trials]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"--grid has {repeated} twice.", "Give each value once.")
