"""What of an answer is scored: that which follows the model's reasoning."""

# What opens and what closes reasoning, in each family's form.
_BLOCKS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<reasoning>", "</reasoning>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis", "<|end|>"),
)
_FINAL_CHANNEL = "<|channel|>final<|message|>"


def final_text(answer: str) -> str:
    """Without a model's reasoning, and the space around it."""
    for opening, closing in _BLOCKS:
        # Many templates end a turn with <|end|>, which closes reasoning only where some was opened.
        if closing != "<|end|>" or opening in answer:
            answer = answer.rpartition(closing)[2]
    return answer.rpartition(_FINAL_CHANNEL)[2].removeprefix("<|start|>assistant").strip()


def ends_in_reasoning(answer: str, expected: str) -> bool:
    """Whether the answer never left its reasoning. The prompt opened a block if `expected` only closes it."""
    for opening, closing in _BLOCKS:
        is_opened = closing in expected and opening not in expected and closing != "<|end|>"
        is_mere_text = expected.rfind(opening) > expected.rfind(closing)
        text = opening * is_opened + answer
        if text.rfind(opening) > text.rfind(closing) and not is_mere_text:
            return True
    return False
