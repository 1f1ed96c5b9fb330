"""YAML and JSON as config files are read: a key that is given twice is refused, and a date stays text."""

import json
from typing import Any

import yaml


class _Loader(yaml.SafeLoader):
    """A run's name may look like a date, even an impossible one."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


class _StrictLoader(_Loader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # Before any `<<` is merged in, whose keys may be overridden on purpose.
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and not key.tag.endswith(":merge"):
                if key.value in seen:
                    raise KeyTwice(f"line {key.start_mark.line + 1}: {key.value} is set twice")
                seen.add(key.value)
        return node


class KeyTwice(ValueError):
    """A mapping has one key twice. The parsers would take the last, with no word."""


def load_yaml(content: str | bytes, *, last_wins: bool = False) -> Any:
    """Raises a `yaml.YAMLError` or a `ValueError`, such as `KeyTwice`."""
    return yaml.load(content, _Loader if last_wins else _StrictLoader)


def load_json(content: str | bytes) -> Any:
    """Raises a `ValueError`, such as `KeyTwice`."""
    return json.loads(content, object_pairs_hook=_unique)


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    values: dict[str, object] = {}
    for key, value in pairs:
        if key in values:
            raise KeyTwice(f"{key} is set twice")
        values[key] = value
    return values
