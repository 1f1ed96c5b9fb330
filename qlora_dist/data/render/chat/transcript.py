"""A conversation's text such that its last answer follows the very prompt that inference gives.

A template often renders a finished answer in another way than the model writes it: without the reasoning,
or without what the generation prompt prefills. The text is then put together from the prompt and the turn.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from qlora_dist.data.render.chat import reasoning
from qlora_dist.data.render.chat.turns import Rendering, Span


@dataclass
class Transcript:
    """A text, and where the assistant's turns are in it."""

    text: str
    history: Rendering
    """It opens `text`, and holds all the turns but perhaps the last."""
    last_turn: dict[int, Span]

    @cached_property
    def turns(self) -> dict[int, Span]:
        """By the index of their message."""
        return {**self.history.turns(), **self.last_turn}


def is_as_inferred(rendering: Rendering, index: int) -> bool:
    """Whether the answer at `index` follows its generation prompt, has its reasoning, and closes that."""
    start, end = rendering.span(index)
    turn = rendering.text[start:end]
    if not rendering.follows_prompt(index) or not reasoning.shows_reasoning(turn, rendering.messages[index]):
        return False
    only_closes = reasoning.CLOSE_TAG in turn and not turn.lstrip().startswith(reasoning.OPEN_TAG)
    return only_closes or not reasoning.opens_reasoning(rendering.prompt(index))


def ending_in_answer(rendering: Rendering) -> Transcript:
    """The rendering's conversation, whose last message is an answer, as the model would write that answer."""
    *history, answer = rendering.messages
    index = len(history)
    if is_as_inferred(rendering, index):
        return Transcript(rendering.text, rendering, {index: rendering.span(index)})

    prompt = rendering.prompt(index)
    inline = reasoning.with_inline_reasoning(answer, prompt)
    for message in (answer, inline):
        attempt = rendering if message is answer else rendering.of([*history, message])
        start, end = attempt.span(index)
        if not reasoning.shows_reasoning(attempt.text[start:end], answer):
            continue
        if is_as_inferred(attempt, index):
            return Transcript(attempt.text, attempt, {index: (start, end)})
        if prompt.endswith(reasoning.OPEN_CHANNEL):
            return _after_prompt(attempt, lambda turn: reasoning.CLOSE_CHANNEL + turn)
        if not reasoning.opens_reasoning(prompt):
            return _after_prompt(attempt, lambda turn: turn)
    bare = rendering.of([*history, reasoning.without_reasoning(answer)])
    return _after_prompt(bare, lambda turn: reasoning.write_reasoning(prompt, answer, turn))


def _after_prompt(rendering: Rendering, rewrite: Callable[[str], str]) -> Transcript:
    """The generation prompt for the rendering's last turn, and then that turn."""
    index = len(rendering.messages) - 1
    start, end = rendering.span(index)
    prompt = rendering.of(rendering.messages[:index], as_prompt=True)
    answered = prompt.text + rewrite(rendering.text[start:end])
    return Transcript(answered + rendering.text[end:], prompt, {index: (len(prompt.text), len(answered))})
