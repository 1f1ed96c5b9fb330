"""Turns a client's conversation or text into the tokens that training would have made of it."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from qlora_dist.config.serving import ConversationSettings
from qlora_dist.data.framing import select_prompt_format, source_formats
from qlora_dist.data.images import ImageFileResolver, ImageIndex, ImageReadOptions
from qlora_dist.data.parse.images import ImageReference
from qlora_dist.data.parse.messages import Message
from qlora_dist.data.parse.values import map_leaves
from qlora_dist.data.render.prompt_format import PromptFormat, PromptRenderer
from qlora_dist.data.render.template import ChatTemplate, Tools
from qlora_dist.data.render.tokens import RenderedText, SpanTokenizer
from qlora_dist.errors import InputError
from qlora_dist.vision.processor import LazyImageProcessor

# Half of a surrogate pair is no text, and these noncharacters mark images and escapes in a rendered prompt.
_NOT_TEXT = re.compile("[\ud800-\udfff\ufdd0-\ufdef]")
# Tokenising takes 150 bytes for each character, so what can hardly fit is refused before that.
_MOST_CHARACTERS_PER_TOKEN = 32
# A renderer remembers the outline of each conversation that it has seen.
_PROMPTS_PER_RENDERER = 1000


class PromptTooLong(InputError):
    """A prompt that leaves no room for its completion."""


@dataclass(frozen=True)
class EncodedPrompt:
    """A prompt's tokens, and the text that they were made from."""

    ids: list[int]
    text: str = ""


class _DataUrlResolver(ImageFileResolver):
    """Takes only an image that comes with its request: never a path or a web address."""

    def resolve_path(self, reference: ImageReference, beside: Path) -> Path:
        if isinstance(reference, str) and not reference.startswith("data:"):
            raise InputError("An image is named, and none is read or fetched.", "Send it as a data URL.")
        return super().resolve_path(reference, beside)


class PromptEncoder:
    """Encodes prompts in a run's prompt format. One thread uses it."""

    def __init__(
        self,
        run: PromptFormat,
        asked: ConversationSettings,
        tokenizer: PreTrainedTokenizerBase,
        processor: LazyImageProcessor | None,
        *,
        max_length: int,
        vocab_size: int,
        box_units: str | None = None,
    ) -> None:
        self.max_length = max_length
        self.vocab_size = vocab_size
        self.vocabulary = SpanTokenizer(tokenizer, processor.written_token if processor else None)
        self._processor = processor
        self._box_units = box_units
        self._prompts_encoded = 0
        self._renderer = functools.cache(self._new_renderer)
        formats = source_formats(run)
        self.takes_conversations = any(map(_was_trained_in_chat_template, formats))
        """False for a model that knows only one prompt and its answer, as in Alpaca's form."""
        like = [{"role": "user", "content": "?"}] if self.takes_conversations else "?"
        chosen = select_prompt_format(formats, like)
        self._format = chosen.with_overrides(asked.system_prompt, asked.chat_template_kwargs)

    def new_image_index(self, folder: Path) -> ImageIndex:
        """The index of one request's images, which it copies to `folder`."""
        if self._processor is None:
            raise InputError(
                "This server takes no images.",
                'Serve a vision-language model without --images false, after `pip install "qlora-dist[vision]"`.',
            )
        resolver = _DataUrlResolver(folder, may_fetch=False)
        return ImageIndex(ImageReadOptions(self._processor, resolver, self._box_units))

    def encode_messages(
        self,
        messages: list[Message],
        tools: Tools = None,
        variables: Mapping[str, object] | None = None,
        image_index: ImageIndex | None = None,
    ) -> EncodedPrompt:
        """The prompt for a conversation's next answer. A special token that it spells out stays text."""
        refuse_non_text([messages, tools, dict(variables or {})])
        if messages[-1]["role"] == "assistant":
            raise InputError("The last message is the assistant's.", "End with the user's or a tool's.")
        if not self.takes_conversations:
            if tools or variables or image_index:
                raise InputError(
                    "This model has no chat template, or wasn't trained in it.",
                    "Leave out tools, images and template variables.",
                )
            return self._tokenize(self._render_single_turn(messages))
        row: dict[str, object] = {"messages": messages}
        if image_index:
            # With "image" ignored, <image> and <img>...</img> in a text stay text.
            row = image_index.mark_row_images(row, ["messages"], {"image"}, Path())
        row |= {"tools": tools} if tools else {}
        row |= {"chat_template_kwargs": variables} if variables else {}
        renderer = self._renderer(messages[0]["role"] in ("system", "developer"))
        return self._tokenize(renderer.prompt_text(row), image_index)

    def encode_text(self, prompt: str | Sequence[int]) -> EncodedPrompt:
        """Token ids, or a text to continue. As in plain text to train on, its special tokens count as such."""
        if not isinstance(prompt, str):
            return EncodedPrompt(self._checked(list(prompt)))
        refuse_non_text(prompt)
        return self._tokenize(RenderedText(self._renderer(False).text.with_single_bos(prompt), [], []))

    def chat_template(self, *, has_tools: bool, variables: Mapping[str, object] | None) -> ChatTemplate:
        """The template that renders a conversation with these variables."""
        chat = self._renderer(False).chat
        return chat.masker_for_row(has_tools=has_tools, variables=variables).template

    def _new_renderer(self, has_own_system: bool) -> PromptRenderer:
        own = self._format
        if has_own_system:  # As in the saved template, it goes over the run's.
            own = dataclasses.replace(own, system_prompt=None, drop_system_message=False)
        if self.takes_conversations:  # What the run's flags say of its columns doesn't hold for a request.
            own = dataclasses.replace(
                own,
                prompt_template="chat",
                prompt_column=None,
                completion_column=None,
                text_column=None,
                ignore_columns=[
                    it for it in own.ignore_columns if it not in ("messages", "tools", "chat_template_kwargs")
                ],
                trained=[],
            )
        return PromptRenderer(own, self.vocabulary)

    def _render_single_turn(self, messages: list[Message]) -> RenderedText:
        if [it["role"] for it in messages] not in (["user"], ["system", "user"], ["developer", "user"]):
            raise InputError(
                "This model has no chat template, or wasn't trained in it, so it takes no conversation.",
                "Send one message of the user's, with or without a system message.",
            )
        *system, question = (self.vocabulary.escape_special_tokens(_text_of(it)) for it in messages)
        renderer = self._renderer(False)
        if system:
            own = dataclasses.replace(self._format, system_prompt=system[0], drop_system_message=False)
            renderer = PromptRenderer(own, self.vocabulary)
        return renderer.prompt_text(question)

    def _tokenize(self, rendered: RenderedText, image_index: ImageIndex | None = None) -> EncodedPrompt:
        self._prompts_encoded += 1
        if self._prompts_encoded % _PROMPTS_PER_RENDERER == 0:
            self._renderer.cache_clear()
        if len(rendered.text) > _MOST_CHARACTERS_PER_TOKEN * self.max_length:
            raise self._too_long(f"{len(rendered.text):,} characters")
        ids = self.vocabulary.encode([rendered], image_index).ids.tolist()
        return EncodedPrompt(self._checked(ids, has_images=bool(image_index)), rendered.text)

    def _checked(self, ids: list[int], *, has_images: bool = False) -> list[int]:
        if not ids:
            raise InputError("The prompt is empty.", "Give some text for the model to continue.")
        if len(ids) >= self.max_length:
            raise self._too_long(f"{len(ids):,} tokens")
        if max(ids) >= self.vocab_size or (min(ids) < 0 and not has_images):
            raise InputError(
                f"The prompt has a token outside the model's vocabulary of {self.vocab_size:,}.",
                "Take it out.",
            )
        return ids

    def _too_long(self, size: str) -> PromptTooLong:
        return PromptTooLong(
            f"The prompt has {size}, and the context is {self.max_length:,} tokens (--max_length).",
            "Shorten it.",
        )


def refuse_non_text(value: object) -> None:
    """Refuses a string, anywhere in a JSON value, with a code point that Unicode doesn't allow in text."""

    def check(leaf: object) -> object:
        if isinstance(leaf, str) and (found := _NOT_TEXT.search(leaf)):
            raise InputError(f"A text holds U+{ord(found[0]):04X}, which is no character.", "Take it out.")
        return leaf

    map_leaves(value, check)


def _was_trained_in_chat_template(own: PromptFormat) -> bool:
    """Also true where the run's data says nothing against the template: plain text, token ids, or no data."""
    if not own.chat_template:
        return False
    if not own.trained:
        return own.prompt_template in ("auto", "chat")
    return own.is_pretemplated or any(
        it["style"] == "chat" or it["kind"] in ("plain text", "token ids") for it in own.trained
    )


def _text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)
