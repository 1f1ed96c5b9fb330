"""Lengths of time, as --time_limit takes them."""

import re

from qlora_dist.errors import InputError


def parse_duration(text: str) -> float:
    """Parse `1h30m` and the like into seconds, or one of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M, D-H:M:S."""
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
