"""The tokens that a reward model reads of a prompt and its answer, by its own tokenizer and template."""

import datetime
from collections.abc import Sequence

import numpy as np

from qlora_dist.data.framing import chat_templates_to_save
from qlora_dist.data.parse.messages import Message
from qlora_dist.data.parse.values import map_leaves
from qlora_dist.data.render.prompt_format import PromptFormat
from qlora_dist.data.render.template import Templates, with_fixed_date
from qlora_dist.data.render.tokens import RenderedText, SpanTokenizer
from qlora_dist.engine.resolve import InferenceModel

ModelInputs = dict[str, np.ndarray]
"""One text's `input_ids` and, for an encoder, perhaps its `token_type_ids`."""


class RewardTokenizer:
    """Encodes exchanges for one reward model. A special token that a text spells out stays text.

    `date` is what a template is told if no run of ours made the model.
    """

    def __init__(self, subject: InferenceModel, date: str) -> None:
        self.tokenizer = tokenizer = subject.tokenizer()
        self.run_format = PromptFormat.from_json(subject.record.prompt_format) if subject.record else None
        run = self.run_format
        templates: Templates = chat_templates_to_save(run, tokenizer) if run else tokenizer.chat_template
        template = templates.get("default") if isinstance(templates, dict) else templates
        self._template = template and with_fixed_date(
            template, datetime.date.fromisoformat(run.date if run else date)
        )
        self._reads_text_pairs = not (self._template or run) and tokenizer.sep_token is not None
        self._vocabulary = None if self._reads_text_pairs else SpanTokenizer(tokenizer)

    def encode(self, prompt: str | Sequence[Message], answer: Sequence[Message]) -> ModelInputs:
        """Encodes any answer at all, even an empty one, as the saved template renders it."""
        is_text, vocabulary = isinstance(prompt, str), self._vocabulary
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if vocabulary is None:
            pair = self.tokenizer(_joined(asked), _joined(answer), split_special_tokens=True, verbose=False)
            return {name: np.array(pair[name]) for name in ("input_ids", "token_type_ids") if name in pair}
        answer = map_leaves(list(answer), vocabulary.escape_json_leaf)
        if self._template and not (is_text and self.run_format and self.run_format.is_pretemplated):
            messages = [*map_leaves(asked, vocabulary.escape_json_leaf), *answer]
            text = self.tokenizer.apply_chat_template(messages, chat_template=self._template, tokenize=False)
        else:
            opening = _joined(asked).removeprefix(vocabulary.bos) if vocabulary.adds_bos else _joined(asked)
            text = vocabulary.with_bos(opening + "\n\n" * (not is_text) + _joined(answer) + vocabulary.eos)
        return {"input_ids": vocabulary.encode([RenderedText(str(text), [], [])]).ids.astype(np.int64)}


def _joined(messages: Sequence[Message]) -> str:
    return "\n\n".join(str(it.get("content") or "") for it in messages)
