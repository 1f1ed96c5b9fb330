"""Whether GRPO teaches SmolLM2-135M-Instruct to call a calculator: `python -m benchmarks.grpo.tool_task FOLDER`.

So small a model never writes a call by itself. A short SFT first shows it the syntax, in a third of its rows; the
others answer at once, which the model can't get right. The reward looks only at the final number.
"""

import random
import sys
from pathlib import Path

from transformers.utils import get_json_schema

import qlora_dist
from benchmarks.preference.train import MODEL


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: One number.
        b: The other.
    """
    return a * b


def conversation(a: int, b: int, *, calls: bool) -> list[dict[str, object]]:
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(a * b)},
    ]
    return [
        {"role": "user", "content": f"What is {a} * {b}?"},
        *turns * calls,
        {"role": "assistant", "content": str(a * b)},
    ]


def main(folder: Path) -> None:
    rng = random.Random(0)
    pairs = list({(rng.randrange(100, 1000), rng.randrange(100, 1000)): None for _ in range(400)})
    shown = [
        {"messages": conversation(*it, calls=number % 3 == 0), "tools": [get_json_schema(multiply)]}
        for number, it in enumerate(pairs[:96])
    ]
    shared = {"lr_scheduler_type": "constant", "report_prompts": 0, "chat_template": "qwen2_5"}
    qlora_dist.finetune(
        MODEL,
        shown,
        output_dir=folder / "sft",
        num_epochs=1,
        global_batch_size=6,
        learning_rate=5e-4,
        **shared,
    )
    rows = [{"question": f"What is {a} * {b}?", "answer": str(a * b)} for a, b in pairs[96:]]
    result = qlora_dist.finetune(
        MODEL,
        rows[50:],
        objective="grpo",
        eval_dataset=rows[:50],
        init_adapter=folder / "sft",
        output_dir=folder / "grpo",
        tools=[multiply],
        reward_funcs="final_number",
        max_completion_length=96,
        global_batch_size=2,
        max_steps=10,
        **shared,
    )
    calls = [line["tools/call_frequency"] for line in result.history if "reward" in line]
    print(
        f"Held-out accuracy: {result.base_metrics['reward']:.2f} before, {result.eval_metrics['reward']:.2f} after."
    )
    print(f"Calls in a sampled completion: {calls[0]:.2f} in the first update, {calls[-1]:.2f} in the last.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
