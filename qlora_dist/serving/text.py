"""A completion's text while its tokens arrive: in whole characters, and with no part of a stop string."""

import functools
import re
from collections import deque
from collections.abc import Iterable, Sequence

from transformers import PreTrainedTokenizerBase

_REPLACEMENT = "\ufffd"
_CONTEXT_TOKENS = 4
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# A byte-level vocabulary spells the printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_CHARACTER = {chr(it): it for it in _PRINTABLE_BYTES} | {
    chr(256 + place): it for place, it in enumerate(sorted(set(range(256)) - set(_PRINTABLE_BYTES)))
}


class TextStream:
    """Decodes one completion token by token, and holds back what a later token may change or end."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int], stop_strings: Sequence[str] = ()
    ) -> None:
        self.has_stopped = False
        """Whether a stop string has come."""
        self.offsets: list[int] = []
        """For each token whose text has been given out whole, where that starts."""
        self._decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._stop_strings = stop_strings
        # A token is decoded after those before it. Alone, it would lose its leading space under SentencePiece.
        tails = ([it for it in prompt[-_CONTEXT_TOKENS - extra :] if it >= 0] for extra in range(4))
        self._context = next((it for it in tails if not self._decode(it).startswith(_REPLACEMENT)), [])
        self._undecoded: list[int] = []
        self._held = ""
        self._held_spans: deque[tuple[int, int]] = deque()
        self._characters_out = 0

    def add(self, token: int) -> str:
        """Takes the next token, and returns the text that is now certain."""
        self._undecoded.append(token)
        return self._advance(is_last=False)

    def finish(self) -> str:
        """Returns the rest, once no token will follow."""
        return "" if self.has_stopped else self._advance(is_last=True)

    def _advance(self, *, is_last: bool) -> str:
        before, whole = self._decode(self._context), self._decode(self._context + self._undecoded)
        if whole.endswith(_REPLACEMENT) and not is_last:
            return ""
        new = whole.removeprefix(before) if whole.startswith(before) else self._decode(self._undecoded)
        start = self._characters_out + len(self._held)
        self._held_spans += [(start, start + len(new))] * len(self._undecoded)
        self._held += new
        self._context, self._undecoded = self._undecoded if new else self._context, []

        found = [place for it in self._stop_strings if (place := self._held.find(it)) >= 0]
        self.has_stopped = bool(found)
        certain = len(self._held) if is_last else start_of_partial_match(self._held, self._stop_strings)
        end = min(found, default=certain)
        text, self._held = self._held[:end], self._held[end:]
        self._characters_out += end
        while self._held_spans and self._held_spans[0][1] <= self._characters_out:
            self.offsets.append(self._held_spans.popleft()[0])
        return text


def start_of_partial_match(text: str, markers: Iterable[str]) -> int:
    """Where the longest end of `text` starts that one of the markers begins with. Its length if there is none."""
    starts = (
        start
        for marker in markers
        for start in range(max(0, len(text) - len(marker)), len(text))
        if text[start] == marker[0] and marker.startswith(text[start:])
    )
    return min(starts, default=len(text))


def token_bytes(tokenizer: PreTrainedTokenizerBase, token: int) -> bytes:
    """A token's own bytes, which may be part of a character."""
    spelling = tokenizer.convert_ids_to_tokens(token) or ""
    decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    alone = decode([token])
    if _REPLACEMENT not in alone:
        return decode([token, token]).removeprefix(alone).encode()  # The first may lose its space.
    if byte := _BYTE_TOKEN.fullmatch(spelling):
        return bytes.fromhex(byte[1])
    if set(spelling) <= _BYTE_OF_CHARACTER.keys():
        return bytes(map(_BYTE_OF_CHARACTER.__getitem__, spelling))
    return alone.encode()
