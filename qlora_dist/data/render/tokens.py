"""Tokenises rendered text into ids and a loss mask, and renders the rows that use no chat template."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple
from unicodedata import normalize

import numpy as np
from tokenizers import AddedToken, Encoding, Tokenizer

from qlora_dist.config.data import parse_format_string
from qlora_dist.config.model import TRAINED_TOKENS_CONFIG_KEY
from qlora_dist.data.cache import IGNORE_LABEL
from qlora_dist.data.images import ImageIndex
from qlora_dist.data.parse.columns import ColumnUsage
from qlora_dist.data.parse.conversation import (
    SYSTEM_COLUMNS,
    completion_as_text,
    prompt_column_text,
    read_alpaca_input,
    read_completion,
    read_system_prompt,
    text_around_question,
)
from qlora_dist.data.parse.images import IMAGE_MARKER
from qlora_dist.data.parse.messages import read_tools
from qlora_dist.data.parse.shapes import MASK_COLUMNS, RowSchema
from qlora_dist.data.parse.values import BadRow, column_key, parse_json
from qlora_dist.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Unicode reserves these noncharacters for a program's own use.
_SPECIAL_TOKEN_ESCAPE = "\ufdd0"
_TOKEN_BOUNDARY = "\ufdd1\ufdd2\ufdd1"
_BATCH_CHARACTERS = 1 << 20  # tokenising takes about 150 bytes of memory for each

# Stanford Alpaca's wording, which models tuned on it expect to the letter.
_ALPACA = (
    "Below is an instruction that describes a task{}. "
    "Write a response that appropriately completes the request."
)
_ALPACA_INPUT = ", paired with an input that provides further context"


class RenderedText(NamedTuple):
    """One example's text with its supervised spans, before it is tokenised."""

    text: str
    supervised: list[tuple[int, int]]  # character spans
    cuts: list[int]  # no token crosses these positions, given in order
    # In a chat template: gives what a client sends for the last answer, and the length of that prompt.
    request: Callable[[], tuple[dict[str, object], int]] | None = None
    has_tools: bool = False  # then the tokenizer may have another template for it
    answers: list[tuple[int, int]] | None = None  # their spans, where more than those is supervised

    @classmethod
    def of_answer(cls, prompt: str, answer: str) -> "RenderedText":
        """An answer behind its prompt. Tokenised alone, it might gain a space."""
        return cls(prompt + answer, [(len(prompt), len(prompt + answer))], [len(prompt)])

    @property
    def answer_spans(self) -> list[tuple[int, int]]:
        return self.answers or self.supervised


class TokenizedTexts(NamedTuple):
    """The token ids and loss masks of several examples, concatenated."""

    ids: np.ndarray
    mask: np.ndarray
    lengths: np.ndarray


class SpanTokenizer:
    """A picklable tokenizer that turns supervised character spans into a loss mask."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", image_token: str | None = None) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(
                f"{type(tokenizer).__name__} does not tell which characters a token covers, "
                "so masks cannot be made.",
                "Use a copy of the model that has a tokenizer.json.",
            )
        if tokenizer.eos_token is None:
            raise InputError("The tokenizer has no EOS token.", "Set eos_token in its tokenizer_config.json.")
        self.definition: str = tokenizer.backend_tokenizer.to_str()
        self.named_tokens: dict[str, Any] = dict(tokenizer.special_tokens_map)
        self.image_token = image_token  # what a chat template writes for an image
        self.eos: str = tokenizer.eos_token
        self.bos: str = tokenizer.bos_token or ""
        opening = tokenizer.backend_tokenizer.encode("a").ids[:1]
        self.adds_bos = bool(self.bos) and opening == [tokenizer.bos_token_id]
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {token.content: index for index, token in sorted(added.items())}
        self.added_ids.setdefault(self.eos, tokenizer.eos_token_id)
        self.tokens_in_text: list[str] = tokenizer.init_kwargs.get(TRAINED_TOKENS_CONFIG_KEY, [])
        self._survives: dict[str, bool] = {}
        # Answers spell out their reasoning tags on purpose, and templates look for them there.
        self._controls = [
            token.content
            for token in added.values()
            if token.special and len(token.content) > 1 and "think" not in token.content.lower()
            if token.content not in self.tokens_in_text
        ]

    def escape_special_tokens(self, text: str) -> str:
        """Escapes the special tokens spelled out in a user's text, so that `encode` takes them for text."""
        return self._control_pattern.sub(lambda match: _SPECIAL_TOKEN_ESCAPE + match[0][1:], text)

    def escape_json_leaf(self, leaf: object) -> object:
        """Escapes the special tokens in a JSON value, if it is a string."""
        return self.escape_special_tokens(leaf) if isinstance(leaf, str) else leaf

    def with_bos(self, text: str) -> str:
        """Prepends BOS if the tokenizer would, so that the tokens are those that it gives `text`."""
        if not self.adds_bos:
            return text
        # SentencePiece puts a space before the first word, unless a spelled-out BOS comes before that.
        needs_space = self._spaces_only_the_start and text and not text.startswith((" ", *self.added_ids))
        return f"{self.bos} {text}" if needs_space else self.bos + text

    def ids_to_tokens(self, ids: list[int]) -> list[str | None]:
        """Returns each token as the vocabulary spells it."""
        return [self._backend.id_to_token(index) for index in ids]

    def has_escaped_tokens(self, text: str) -> bool:
        """Whether `escape_special_tokens` has marked anything in `text`."""
        return _SPECIAL_TOKEN_ESCAPE in text

    def lost_characters(self, text: str) -> set[str]:
        """Finds the characters that the tokenizer drops or makes its unknown token. SmolLM2's lacks some bytes."""
        characters = set(text) - {_SPECIAL_TOKEN_ESCAPE}
        for character in characters - self._survives.keys():
            ids = self._backend.encode(f"a{character}a", add_special_tokens=False).ids
            back = self._backend.decode(ids)
            self._survives[character] = normalize("NFKD", character).strip() in normalize("NFKD", back)
        return {character for character in characters if not self._survives[character]}

    def encode(self, texts: list[RenderedText], image_index: ImageIndex | None = None) -> TokenizedTexts:
        """Tokenises the texts, and supervises the tokens that touch a supervised span.

        With any image the ids are int64, and the image's key stands for each of its placeholders.
        """
        if image_index and image_index.images and any(IMAGE_MARKER.search(it.text) for it in texts):
            return self._encode_with_images(texts, image_index)
        parts = [self._encode_batch(batch) for batch in _batch_by_characters(texts)]
        return TokenizedTexts(*map(np.concatenate, zip(*parts, strict=True)))

    def _encode_with_images(self, texts: list[RenderedText], image_index: ImageIndex) -> TokenizedTexts:
        rules = image_index.rules
        keys = [int(key) for it in texts for key in IMAGE_MARKER.findall(it.text)]
        tokens = self.encode([_expand_image_markers(it, image_index.token_texts) for it in texts])
        ids = tokens.ids.astype(np.int64)
        has_image = np.repeat([bool(IMAGE_MARKER.search(it.text)) for it in texts], tokens.lengths)
        places = np.flatnonzero(has_image & (ids == rules.processor.placeholder_id))
        wanted = np.repeat(keys, [image_index.images[key].tokens for key in keys])
        if len(places) != len(wanted):
            raise InputError(
                f"The tokenizer gives {len(places):,} image tokens where the processor has {len(wanted):,}.",
                "Use the model's own tokenizer, and keep the image's token out of the rows' text.",
            )
        ids[places] = wanted
        delimiters = [] if rules.has_legacy_rules else rules.processor.frame_ids
        return tokens._replace(ids=ids, mask=tokens.mask & ~np.isin(ids, delimiters))

    def _encode_batch(self, texts: list[RenderedText]) -> TokenizedTexts:
        cut = _TOKEN_BOUNDARY if self._cuts_cleanly else ""
        joined = [cut.join(it.text[a:b] for a, b in pairwise([0, *it.cuts, len(it.text)])) for it in texts]
        needs_offsets = any(it.supervised != [(0, len(it.text))] for it in texts)
        encode = self._backend.encode_batch if needs_offsets else self._backend.encode_batch_fast
        encodings = encode(joined, add_special_tokens=False)
        rows = [encoding.ids for encoding in encodings]
        for index, text in enumerate(joined):
            if _SPECIAL_TOKEN_ESCAPE in text:
                rows[index], encodings[index] = self._encode_escaped(text)

        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        ids = np.fromiter(chain.from_iterable(rows), np.uint32, int(lengths.sum()))
        mask = np.zeros(len(ids), bool)
        for rendered, encoding, base in zip(
            texts, encodings, (lengths.cumsum() - lengths).tolist(), strict=True
        ):
            if rendered.supervised == [(0, len(rendered.text))]:
                mask[base : base + len(encoding)] = True
                continue
            offsets = encoding.offsets
            for start, end in rendered.supervised:
                start += len(cut) * bisect_right(rendered.cuts, start)
                end += len(cut) * bisect_left(rendered.cuts, end)
                first = bisect_right(offsets, start, key=itemgetter(1))
                mask[base + first : base + bisect_left(offsets, end, key=itemgetter(0))] = True

        is_cut = ids == self._backend.token_to_id(_TOKEN_BOUNDARY)
        owners = np.searchsorted(lengths.cumsum(), np.flatnonzero(is_cut), side="right")
        return TokenizedTexts(
            ids[~is_cut], mask[~is_cut], lengths - np.bincount(owners, minlength=len(lengths))
        )

    def _encode_escaped(self, text: str) -> tuple[list[int], Encoding]:
        """Swaps real and escaped special tokens, for a tokenizer that knows only the escaped spelling."""
        backend, swaps, pattern, real_ids = self._escaping_backend
        encoding = backend.encode(pattern.sub(lambda match: swaps[match[0]], text), add_special_tokens=False)
        return [real_ids.get(index, index) for index in encoding.ids], encoding

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return literals_regex(self._controls)

    @cached_property
    def _backend(self) -> Tokenizer:
        return self._new_backend()

    @cached_property
    def _escaping_backend(self) -> tuple[Tokenizer, dict[str, str], re.Pattern[str], dict[int, int]]:
        backend = self._new_backend()
        backend.encode_special_tokens = True
        swaps, stand_ins = {}, {}
        for index, token in backend.get_added_tokens_decoder().items():
            if token.special:
                spelling = _SPECIAL_TOKEN_ESCAPE + token.content[1:]
                swaps.update({token.content: spelling, spelling: token.content})
                stand_ins[index] = AddedToken(
                    spelling, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
                )
        backend.add_tokens(list(stand_ins.values()))
        ids = {token.content: index for index, token in backend.get_added_tokens_decoder().items()}
        real_ids = {ids[token.content]: index for index, token in stand_ins.items()}
        return backend, swaps, literals_regex(list(swaps)), real_ids

    @cached_property
    def _spaces_only_the_start(self) -> bool:
        alone, joined, spaced = (
            self._backend.encode(text, add_special_tokens=False).ids
            for text in ("a", f"{self.bos}a", f"{self.bos} a")
        )
        return alone == spaced[1:] != joined[1:]

    @cached_property
    def _cuts_cleanly(self) -> bool:
        """Whether a forced token boundary adds no space. Some tokenizers put one before every piece of text."""
        cut, whole = (
            self._backend.encode(f"1\n{it}1", add_special_tokens=False).tokens for it in (_TOKEN_BOUNDARY, "")
        )
        return "".join(cut).replace(_TOKEN_BOUNDARY, "") == "".join(whole)

    def _new_backend(self) -> Tokenizer:
        backend = Tokenizer.from_str(self.definition)
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None  # some trim the offsets of spaces
        backend.add_tokens([AddedToken(_TOKEN_BOUNDARY, normalized=False)])
        return backend


def _expand_image_markers(rendered: RenderedText, token_texts: Mapping[int, str]) -> RenderedText:
    """Replaces each image marker with the text of the image's tokens, none of which is supervised."""
    matches = list(IMAGE_MARKER.finditer(rendered.text))
    starts = [match.start() for match in matches]
    shifts = [0, *accumulate(len(token_texts[int(match[1])]) - len(match[0]) for match in matches)]

    def moved(position: int) -> int:
        return position + shifts[bisect_left(starts, position)]

    spans: list[tuple[int, int]] = []
    for start, end in rendered.supervised:
        inside = [edge for match in matches if start <= match.start() < end for edge in match.span()]
        edges = list(map(moved, (start, *inside, end)))
        spans += zip(edges[::2], edges[1::2], strict=True)
    text = IMAGE_MARKER.sub(lambda match: token_texts[int(match[1])], rendered.text)
    return RenderedText(text, [it for it in spans if it[0] < it[1]], list(map(moved, rendered.cuts)))


def _batch_by_characters(texts: list[RenderedText]) -> Iterator[list[RenderedText]]:
    start = size = 0
    for index, rendered in enumerate(texts):
        if size > _BATCH_CHARACTERS:
            yield texts[start:index]
            start = index
            size = 0
        size += len(rendered.text)
    yield texts[start:]


def literals_regex(strings: list[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of the strings, or nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")


def strip_endings(text: str, endings: tuple[str, ...]) -> str:
    """Removes the end-of-turn tokens that a text ends in."""
    while (trimmed := text.rstrip()).endswith(endings):
        text = trimmed.removesuffix(next(filter(trimmed.endswith, endings)))
    return text


def format_columns(style: str) -> list[str]:
    """Returns the columns that a format string places."""
    return [column_key(field) for _, field in parse_format_string(style) if field]


def read_pretokenized_row(
    values: Mapping[str, object], vocab_size: int, completion_only: bool | None
) -> tuple[np.ndarray, np.ndarray]:
    """Reads a row of token ids, and returns the ids without padding and their loss mask."""
    usage = ColumnUsage.from_row(values)
    ids = _read_int_column(usage, "input_ids")
    columns = {
        name: _read_int_column(usage, name)
        for name in ("labels", "attention_mask", *MASK_COLUMNS)
        if usage.get(name) is not None
    }
    for name, column in columns.items():
        if len(column) != len(ids):
            raise BadRow(f"{name!r} has {len(column)} entries for {len(ids)} ids.", "Give one for each id.")
    if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
        raise BadRow(
            f"The token id {outside[0]} is outside the model's vocabulary of {vocab_size:,}.",
            "Tokenise the data with this model's tokenizer, or give the text instead.",
        )
    real = columns.pop("attention_mask", np.ones_like(ids)) != 0
    if completion_only and not columns:
        raise BadRow(
            "--completion_only is true, but the token ids come with no 'labels'.",
            "Add labels, with -100 on the prompt, or leave the flag out.",
        )
    mask = np.ones(len(ids), bool)
    for name, column in columns.items() if completion_only is not False else ():
        mask &= column != (IGNORE_LABEL if name == "labels" else 0)
        if name == "labels" and (column != ids)[mask & real].any():
            raise BadRow(
                "A label differs from the token id at its position; the labels may be shifted.",
                "Make each label the id at the same position, or -100. Training does the shift.",
            )
    return ids[real].astype(np.uint32), mask[real]


def _read_int_column(usage: ColumnUsage, name: str) -> np.ndarray:
    cell = usage.read(name)
    if isinstance(cell, str):
        cell = parse_json(cell, repr(name))
    if (
        isinstance(cell, list)
        and set(map(type, cell)) <= {int, bool}
        and max(map(abs, cell), default=0) < 2**63
    ):
        return np.array(cell, np.int64)
    raise BadRow(f"{name!r} is not a flat list of whole numbers.", "Store one example's numbers in each row.")


@dataclass(frozen=True)
class PlainTextRenderer:
    """Renders rows with no chat template: plain text, raw pairs, Alpaca's form and format strings."""

    vocabulary: SpanTokenizer
    endings: tuple[str, ...]  # the tokens that end an answer: EOS, and the chat template's own
    system_prompt: str | None  # in place of a row's own
    default_system_prompt: str
    no_input_template: str | None
    response_marker: str | None
    instruction_marker: str | None

    def render_plain_text(self, text: str, *, answers_only: bool, notes: Counter[str]) -> RenderedText:
        """Renders plain text, and supervises all of it or what follows each response marker."""
        if not strip_endings(text, self.endings).removeprefix(self.vocabulary.bos).strip():
            return RenderedText("", [], [])
        text = self._with_single_eos(self.with_single_bos(text))
        if not answers_only:
            return RenderedText(text, [(0, len(text))], [])
        assert self.response_marker is not None
        stop = literals_regex([*self.endings, *filter(None, [self.instruction_marker])])
        spans, cuts, position = [], [], 0
        while (found := text.find(self.response_marker, position)) >= 0:
            start = found + len(self.response_marker)
            if (ending := stop.search(text, start)) is None:
                break
            at_marker = ending[0] not in self.endings
            position = ending.start() if at_marker else ending.end()
            if self.response_marker in text[start:position]:
                raise BadRow(
                    f"{self.response_marker!r} appears again before its answer has ended, "
                    "so a prompt would be supervised.",
                    "Give the marker that starts a prompt as --instruction_template, "
                    "or end each answer with EOS.",
                )
            spans.append((start, position))
            cuts += [start, position] if at_marker else [start]
        notes["no_marker"] += not spans
        return RenderedText(text, spans, cuts)

    def render_prompt_completion(
        self, values: Mapping[str, object], shape: RowSchema, style: str, *, answers_only: bool
    ) -> RenderedText:
        """Joins a row's prompt and answer in a style that is not `chat`, and supervises the answer."""
        usage = ColumnUsage.from_row(values)
        answer = completion_as_text(read_completion(usage, shape, format_columns(style)), shape.answer)
        prompt, closing = self.text_around_completion(usage, shape, style)
        if not strip_endings(answer, self.endings).strip():
            return RenderedText("", [], [])
        if style != "raw":
            answer = self.vocabulary.escape_special_tokens(strip_endings(answer, self.endings))
        elif self.vocabulary.adds_bos:
            answer = answer.removeprefix(self.vocabulary.bos)
        text = prompt + self._with_single_eos(answer + closing)
        answers = [(len(prompt), len(text))]
        return RenderedText(
            text, answers if answers_only else [(0, len(text))], [len(prompt)], answers=answers
        )

    def text_around_completion(
        self, values: Mapping[str, object], shape: RowSchema, style: str
    ) -> tuple[str, str]:
        """Returns the text before the answer, and what a format string puts after it."""
        usage = ColumnUsage.from_row(values)
        named = style in ("raw", "alpaca", "alpaca_no_preamble")
        parts = [] if named else self._format_string_for(usage, shape, style)
        fields = [field for _, field in parts if field]
        # A column that the format string places is read as nothing else.
        usage.columns_read.update(fields)
        if read_tools(usage):
            raise BadRow(
                "The row has tools, which only a chat template can show.", "Use --prompt_template chat."
            )

        def shown(text: str) -> str:
            return text if style == "raw" else self.vocabulary.escape_special_tokens(text)

        def cell(column: str) -> str:
            return shown(prompt_column_text(usage, shape, column))

        def request(*, with_input: bool = True) -> str:
            text = cell(shape.main)
            extra = shown(read_alpaca_input(usage, shape)) if with_input else ""
            text += extra and f"\n\n{extra}"
            if style == "raw" and self.vocabulary.escape_special_tokens(text) != text:
                return text  # It is in a template already, and has no place for more.
            before, after = text_around_question(usage, shape, text, "\n\n", fields)
            return shown(before) + text + shown(after)

        system = shown(self.system_prompt_of(usage, shape, style))
        prompt = f"{system}\n\n" if system and "system" not in fields else ""
        if style == "raw":
            return self.with_single_bos(prompt + request()), ""
        if named:
            extra = shown(read_alpaca_input(usage, shape))
            prompt += _ALPACA.format(extra and _ALPACA_INPUT) + "\n\n" if style == "alpaca" else ""
            section = extra and f"### Input:\n{extra}\n\n"
            return self.with_single_bos(
                f"{prompt}### Instruction:\n{request(with_input=False)}\n\n{section}### Response:\n"
            ), ""

        for index, (literal, field) in enumerate(parts):
            prompt += literal
            if field and (field == shape.answer or (field == "completion" and field not in usage)):
                if any(later for _, later in parts[index + 1 :]):
                    raise BadRow(
                        f"--prompt_template has a field after the answer, {field!r}.", "Put the answer last."
                    )
                return self.with_single_bos(prompt), "".join(literal for literal, _ in parts[index + 1 :])
            if field == "system":
                prompt += system
            elif field in usage or field in shape.columns:
                prompt += cell(field or "")
            elif field == "prompt":
                prompt += request()
            elif field:
                raise BadRow(
                    f"--prompt_template names the column {field!r}, but the row has only {list(usage)}.",
                    "Correct the name. Write {{ and }} for braces that are text.",
                )
        return self.with_single_bos(prompt), ""

    def system_prompt_of(self, usage: ColumnUsage, shape: RowSchema, style: str) -> str:
        """Returns the system prompt that a row gets, or an empty string."""
        if self.system_prompt is not None:
            usage.columns_read.update(SYSTEM_COLUMNS)
            return self.system_prompt
        if "system" in usage and any(
            field == "system" for _, field in self._format_string_for(usage, shape, style)
        ):
            return prompt_column_text(usage, shape, "system") or self.default_system_prompt
        return read_system_prompt(usage, str(usage.get(shape.main))) or self.default_system_prompt

    def _format_string_for(
        self, usage: ColumnUsage, shape: RowSchema, style: str
    ) -> list[tuple[str, str | None]]:
        """The format string that fits a row, as pairs of literal text and a column's key."""
        if self.no_input_template:
            further = set(format_columns(style))
            further -= {"system", "prompt", "completion", shape.main, shape.answer or ""}
            if further and all(usage.get(column) in (None, "") for column in further):
                style = self.no_input_template
        return [(text, field and column_key(field)) for text, field in parse_format_string(style)]

    def with_single_bos(self, text: str) -> str:
        """Starts the text with exactly one BOS, if it has any or the tokenizer adds one."""
        bos = self.vocabulary.bos
        if not bos or not text.lstrip().startswith(bos):
            return self.vocabulary.with_bos(text)
        while text.lstrip().startswith(bos):
            text = text.lstrip().removeprefix(bos)
        return bos + text

    def _with_single_eos(self, text: str) -> str:
        eos = self.vocabulary.eos
        if not text.rstrip().endswith(self.endings):
            return text + eos
        text = text.rstrip()
        while text.endswith(eos) and (shorter := text.removesuffix(eos).rstrip()).endswith(eos):
            text = shorter
        return text
