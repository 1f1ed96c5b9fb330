"""A model sits an exam: the ranks answer its questions, and the answers are scored."""

from collections.abc import Collection

from transformers import PreTrainedTokenizerBase

from qlora_dist.data.render.prompt_format import continuation
from qlora_dist.scoring.exam import Exam, Marks
from qlora_dist.step.decode import Decoding
from qlora_dist.step.engine import Pause, StepEngine


def sit_exam(
    exam: Exam, engine: StepEngine, decoding: Decoding, tokenizer: PreTrainedTokenizerBase, pause: Pause
) -> Marks:
    """All ranks call this, and get the same marks."""
    prompts = [question.prompt for question in exam.questions]
    answers = engine.answer(prompts, decoding, exam.max_new_tokens, pause)
    texts = [answer_text(tokenizer, *pair, decoding.stops) for pair in zip(prompts, answers, strict=True)]
    cut_off = [row for row, answer in enumerate(answers) if answer[-1] not in decoding.stops]
    return exam.mark(texts, cut_off, engine.strategy.ranks)


def answer_text(
    tokenizer: PreTrainedTokenizerBase, prompt: list[int], answer: list[int], stops: Collection[int]
) -> str:
    """Without its stop token."""
    return continuation(tokenizer, prompt, answer[:-1] if answer and answer[-1] in stops else answer)
