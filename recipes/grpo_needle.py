"""The rewards of grpo_needle.yaml. Run as a script, it prints the rows, which reasoning-gym makes."""

import difflib
import json


def correct(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """reasoning-gym's own score: the name alone, whatever its case and spaces."""
    pairs = zip(completions, answer, strict=True)
    return [float("".join(text.lower().split()) == name.lower()) for text, name in pairs]


def closeness(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """Partial credit. The untrained model is never right, so `correct` alone would give no signal."""
    pairs = zip(completions, answer, strict=True)
    return [difflib.SequenceMatcher(None, text, name).ratio() for text, name in pairs]


def brevity(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [-len(ids) / 16 for ids in completion_ids]


if __name__ == "__main__":
    import reasoning_gym

    sizes = {"min_num_statements": 4, "max_num_statements": 6}
    for row in reasoning_gym.create_dataset("needle_haystack", size=1200, seed=1, **sizes):
        print(json.dumps({"question": row["question"], "answer": row["answer"]}))
