"""Prints the rows of grpo_arithmetic.yaml: reasoning-gym's `basic_arithmetic`, with two numbers of up to 10."""

import json

import reasoning_gym

rows = reasoning_gym.create_dataset(
    "basic_arithmetic",
    size=3000,
    seed=1,
    max_terms=2,
    max_digits=1,
    allow_parentheses=False,
    operators=("+", "-", "*"),  # Without parentheses, its answers to most divisions are wrong.
)
# Each question once, so that no held-out one is trained on.
for question, answer in {row["question"]: row["answer"] for row in rows}.items():
    print(json.dumps({"question": question, "answer": answer}))
