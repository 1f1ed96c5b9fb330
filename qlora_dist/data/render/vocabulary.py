"""Text with marked answers becomes token ids and a mask."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, pairwise
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple
from unicodedata import normalize

import numpy as np
from tokenizers import AddedToken, Encoding, Tokenizer

from qlora_dist.config.model import TOKENS_IN_TEXT
from qlora_dist.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Unicode reserves these noncharacters for a program's own use.
_DISGUISE = "\ufdd0"
_CUT = "\ufdd1\ufdd2\ufdd1"
_BATCH_CHARACTERS = 1 << 20  # tokenising takes about 150 bytes of memory for each


class MarkedText(NamedTuple):
    """One example, before it is tokenised."""

    text: str
    supervised: list[tuple[int, int]]  # character spans
    cuts: list[int]  # no token crosses these positions, given in order
    # In a chat template: gives what a client sends for the last answer, and the length of that prompt.
    request: Callable[[], tuple[dict[str, object], int]] | None = None
    has_tools: bool = False  # then the tokenizer may have another template for it
    answers: list[tuple[int, int]] | None = None  # their spans, where more than those is supervised

    @property
    def answer_spans(self) -> list[tuple[int, int]]:
        return self.answers or self.supervised


class Tokens(NamedTuple):
    """Several examples, end to end."""

    ids: np.ndarray
    mask: np.ndarray
    lengths: np.ndarray


class Vocabulary:
    """What the data layer needs of a tokenizer, in a form that can be sent to a worker."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", picture_token: str | None = None) -> None:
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
        self.picture_token = picture_token  # what a chat template writes for a picture
        self.eos: str = tokenizer.eos_token
        self.bos: str = tokenizer.bos_token or ""
        opening = tokenizer.backend_tokenizer.encode("a").ids[:1]
        self.adds_bos = bool(self.bos) and opening == [tokenizer.bos_token_id]
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {token.content: index for index, token in sorted(added.items())}
        self.added_ids.setdefault(self.eos, tokenizer.eos_token_id)
        self.tokens_in_text: list[str] = tokenizer.init_kwargs.get(TOKENS_IN_TEXT, [])
        self._survives: dict[str, bool] = {}
        # Answers spell out their reasoning tags on purpose, and templates look for them there.
        self._controls = [
            token.content
            for token in added.values()
            if token.special and len(token.content) > 1 and "think" not in token.content.lower()
            if token.content not in self.tokens_in_text
        ]

    def disguise(self, text: str) -> str:
        """Marks the control tokens spelled out in a user's text, so that `encode` takes them for text."""
        return self._control_pattern.sub(lambda match: _DISGUISE + match[0][1:], text)

    def disguise_leaf(self, leaf: object) -> object:
        """Like `disguise`, for a JSON value that may not be text."""
        return self.disguise(leaf) if isinstance(leaf, str) else leaf

    def with_bos(self, text: str) -> str:
        """Text whose tokens are those that the tokenizer gives `text` when it may add its BOS."""
        if not self.adds_bos:
            return text
        # SentencePiece puts a space before the first word, unless a spelled-out BOS comes before that.
        needs_space = self._spaces_only_the_start and text and not text.startswith((" ", *self.added_ids))
        return f"{self.bos} {text}" if needs_space else self.bos + text

    def spellings(self, ids: list[int]) -> list[str | None]:
        """Each token as the vocabulary spells it."""
        return [self._backend.id_to_token(index) for index in ids]

    def has_disguise(self, text: str) -> bool:
        """Whether `disguise` has marked anything in `text`."""
        return _DISGUISE in text

    def lost_characters(self, text: str) -> set[str]:
        """Those that the tokenizer drops or turns into its unknown token. SmolLM2's lacks some bytes."""
        characters = set(text) - {_DISGUISE}
        for character in characters - self._survives.keys():
            ids = self._backend.encode(f"a{character}a", add_special_tokens=False).ids
            back = self._backend.decode(ids)
            self._survives[character] = normalize("NFKD", character).strip() in normalize("NFKD", back)
        return {character for character in characters if not self._survives[character]}

    def encode(self, texts: list[MarkedText]) -> Tokens:
        """The ids of all the texts, with the tokens that touch a supervised span marked."""
        parts = [self._encode_batch(batch) for batch in _batches(texts)]
        return Tokens(*map(np.concatenate, zip(*parts, strict=True)))

    def _encode_batch(self, texts: list[MarkedText]) -> Tokens:
        cut = _CUT if self._cuts_cleanly else ""
        joined = [cut.join(it.text[a:b] for a, b in pairwise([0, *it.cuts, len(it.text)])) for it in texts]
        needs_offsets = any(it.supervised != [(0, len(it.text))] for it in texts)
        encode = self._backend.encode_batch if needs_offsets else self._backend.encode_batch_fast
        encodings = encode(joined, add_special_tokens=False)
        rows = [encoding.ids for encoding in encodings]
        for index, text in enumerate(joined):
            if _DISGUISE in text:
                rows[index], encodings[index] = self._encode_disguised(text)

        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        ids = np.fromiter(chain.from_iterable(rows), np.uint32, int(lengths.sum()))
        mask = np.zeros(len(ids), bool)
        for marked, encoding, base in zip(
            texts, encodings, (lengths.cumsum() - lengths).tolist(), strict=True
        ):
            if marked.supervised == [(0, len(marked.text))]:
                mask[base : base + len(encoding)] = True
                continue
            offsets = encoding.offsets
            for start, end in marked.supervised:
                start += len(cut) * bisect_right(marked.cuts, start)
                end += len(cut) * bisect_left(marked.cuts, end)
                first = bisect_right(offsets, start, key=itemgetter(1))
                mask[base + first : base + bisect_left(offsets, end, key=itemgetter(0))] = True

        is_cut = ids == self._backend.token_to_id(_CUT)
        owners = np.searchsorted(lengths.cumsum(), np.flatnonzero(is_cut), side="right")
        return Tokens(ids[~is_cut], mask[~is_cut], lengths - np.bincount(owners, minlength=len(lengths)))

    def _encode_disguised(self, text: str) -> tuple[list[int], Encoding]:
        """Swaps real and disguised control tokens, for a tokenizer that knows only the disguised spelling."""
        backend, swaps, pattern, real_ids = self._disguised_backend
        encoding = backend.encode(pattern.sub(lambda match: swaps[match[0]], text), add_special_tokens=False)
        return [real_ids.get(index, index) for index in encoding.ids], encoding

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return any_of(self._controls)

    @cached_property
    def _backend(self) -> Tokenizer:
        return self._new_backend()

    @cached_property
    def _disguised_backend(self) -> tuple[Tokenizer, dict[str, str], re.Pattern[str], dict[int, int]]:
        backend = self._new_backend()
        backend.encode_special_tokens = True
        swaps, stand_ins = {}, {}
        for index, token in backend.get_added_tokens_decoder().items():
            if token.special:
                spelling = _DISGUISE + token.content[1:]
                swaps.update({token.content: spelling, spelling: token.content})
                stand_ins[index] = AddedToken(
                    spelling, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
                )
        backend.add_tokens(list(stand_ins.values()))
        ids = {token.content: index for index, token in backend.get_added_tokens_decoder().items()}
        real_ids = {ids[token.content]: index for index, token in stand_ins.items()}
        return backend, swaps, any_of(list(swaps)), real_ids

    @cached_property
    def _spaces_only_the_start(self) -> bool:
        alone, joined, spaced = (
            self._backend.encode(text, add_special_tokens=False).ids
            for text in ("a", f"{self.bos}a", f"{self.bos} a")
        )
        return alone == spaced[1:] != joined[1:]

    @cached_property
    def _cuts_cleanly(self) -> bool:
        """False for tokenizers that put a space before every piece of text, where a cut would add one."""
        cut, whole = (self._backend.encode(f"1\n{it}1", add_special_tokens=False).tokens for it in (_CUT, ""))
        return "".join(cut).replace(_CUT, "") == "".join(whole)

    def _new_backend(self) -> Tokenizer:
        backend = Tokenizer.from_str(self.definition)
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None  # some trim the offsets of spaces
        backend.add_tokens([AddedToken(_CUT, normalized=False)])
        return backend


def _batches(texts: list[MarkedText]) -> Iterator[list[MarkedText]]:
    start = size = 0
    for index, marked in enumerate(texts):
        if size > _BATCH_CHARACTERS:
            yield texts[start:index]
            start = index
            size = 0
        size += len(marked.text)
    yield texts[start:]


def any_of(strings: list[str]) -> re.Pattern[str]:
    """A pattern that matches the longest of the strings, or nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")
