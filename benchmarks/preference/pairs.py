"""Pairs that are generated from GSM8K: a worked answer, against a copy in which one step's result is wrong."""

import json
import random
import re
from pathlib import Path

_STEP = re.compile(r"<<[^<>=]*=(\d+)>>")
_ANNOTATION = re.compile(r"<<[^<>]*>>")


def write_pairs(
    source: Path, target: Path, count: int, *, prompt_ratio: float = 0, longest: int = 10**6
) -> None:
    """With `prompt_ratio`, other problems go in front until the prompt is so many times an answer's length.

    Each row gets other ones, so that no two pairs share them. Answers over `longest` characters are left out.
    """
    rows = [json.loads(line) for line in source.read_text().splitlines()]
    rng = random.Random(0)
    spare = rows[::-1]
    pairs = []
    for row in rows:
        answer = _ANNOTATION.sub("", row["answer"])
        if not (steps := list(_STEP.finditer(row["answer"]))) or len(answer) > longest:
            continue
        step = rng.choice(steps)
        wrong = str(int(step[1]) + rng.choice([1, 2, 3, 5, 10]))
        # The slip is carried on wherever that result is used.
        rest = re.sub(rf"(?<![\d.,]){step[1]}(?![\d,]|\.\d)", wrong, row["answer"][step.end() :])
        rejected = _ANNOTATION.sub("", row["answer"][: step.end()] + rest)
        prompt = f"Question: {row['question']}\nAnswer:\n"
        # Prose has about 1.5 times as many characters to a token as sums have.
        while len(prompt) < 1.5 * prompt_ratio * len(answer) - 120:
            prompt = f"An earlier question: {spare.pop(0)['question']}\n\n{prompt}"
        if rejected != answer:
            pairs.append({"prompt": prompt, "chosen": answer, "rejected": rejected})
        if len(pairs) == count:
            break
    target.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


def swap_for_unlike(path: Path) -> None:
    """Give each pair the next one's rejected answer. Then its two answers share nothing but the prompt."""
    pairs = [json.loads(line) for line in path.read_text().splitlines()]
    others = [pair["rejected"] for pair in pairs[1:] + pairs[:1]]
    lines = (json.dumps(pair | {"rejected": other}) + "\n" for pair, other in zip(pairs, others, strict=True))
    path.write_text("".join(lines))
