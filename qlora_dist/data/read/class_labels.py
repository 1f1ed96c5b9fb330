"""The names of a `ClassLabel`, which the `datasets` library stores apart from the numbers in the rows."""

import json
from collections.abc import Mapping
from typing import Any

from qlora_dist.data.rows.values import BadRow

Classes = Any
"""A list of names; or, for a column of objects, a mapping from keys to the same."""

_LISTS = ("feature", "list", "sequence", "large_list")


def classes_of_schema(metadata: Mapping[bytes, bytes] | None) -> dict[str, Classes]:
    """Returns the names by column, from the metadata of a Parquet or Arrow file."""
    try:
        return _classes(json.loads((metadata or {})[b"huggingface"])["info"]["features"]) or {}
    except (LookupError, TypeError, ValueError):
        return {}


def classes_of_card(info: object, subset: str | None) -> dict[str, Classes]:
    """Returns the names by column, from the `dataset_info` of a data set's card."""
    entries = [it for it in (info if isinstance(info, list) else [info]) if isinstance(it, dict)]
    own = [it for it in entries if it.get("config_name", "default") == subset] or entries[: len(entries) == 1]
    found = _classes(own[0].get("features")) if own else None
    return found if isinstance(found, dict) else {}


def with_names(value: object, classes: Classes) -> Any:
    """Returns a row, or a value in it, with each class's name in place of its number."""
    if isinstance(value, list):
        return [with_names(item, classes) for item in value]
    if isinstance(classes, Mapping):
        if not isinstance(value, dict):
            return value
        return value | {key: with_names(value[key], own) for key, own in classes.items() if key in value}
    # A table holds the number as text, or else the name itself.
    if isinstance(value, str) and value not in classes and value.removeprefix("-").isdecimal():
        value = int(value)
    if type(value) is not int:
        return value
    if value == -1:  # No label, as in a test split whose answers are secret.
        return None
    if not 0 <= value < len(classes):
        return BadRow(f"The class {value} is not among the {len(classes)} that have a name.", "Correct it.")
    return classes[value]


def _classes(feature: object) -> Classes | None:
    """Of features as JSON has them, or as a card's YAML does."""
    if isinstance(feature, list):
        if all(isinstance(it, dict) and isinstance(it.get("name"), str) for it in feature):
            return _classes({it["name"]: it for it in feature})
        return _classes(feature[0]) if len(feature) == 1 else None
    if not isinstance(feature, dict):
        return None
    in_card = feature.get("class_label")  # unless a column is called so
    is_in_card = isinstance(in_card, dict) and in_card.keys() == {"names"}
    if is_in_card or feature.get("_type") == "ClassLabel":
        names = (feature["class_label"] if is_in_card else feature).get("names") or ()
        if isinstance(names, dict):
            names = [names[key] for key in sorted(names, key=int)]
        return list(map(str, names)) or None
    if isinstance(feature.get("_type") or feature.get("name"), str):
        inner = (_classes(feature[key]) for key in (*_LISTS, "dtype", "struct") if key in feature)
        return next(filter(None, inner), None)
    return {key: found for key, it in feature.items() if (found := _classes(it))} or None
