"""A run's tokenizer: the one that it starts from, with the tokens that it adds."""

import contextlib
import itertools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from tokenizers import AddedToken

from qlora_dist.config.model import TOKENS_IN_TEXT
from qlora_dist.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def refuse_empty(tokenizer: "PreTrainedTokenizerBase", model: str) -> None:
    """Refuse what transformers makes of a folder without tokenizer files: special tokens, and no more."""
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{model} has no tokenizer.", "Save one beside the weights.")


def find_token(tokenizer: "PreTrainedTokenizerBase", name: str) -> int | None:
    """The id of the token whose text is `name` or, failing that, which the vocabulary spells so."""
    listed = _listed_id(tokenizer, name)
    if listed is not None and tokenizer.decode([listed]) == name:
        return listed
    alone = tokenizer.encode(name, add_special_tokens=False)
    return alone[0] if len(alone) == 1 and tokenizer.decode(alone).strip() == name else listed


def add_named_tokens(
    tokenizer: "PreTrainedTokenizerBase", names: Sequence[str], template: str | None
) -> None:
    """Make one token of each name, and leave those that are one already as they are.

    Only a token with which the chat `template` marks turns becomes special: a server drops those from answers.
    """
    frame = _frame_of_turns(tokenizer, template)
    new = [name for name in names if not _is_one_token(tokenizer, name)]
    # Each call rebuilds the tokenizer's search for added tokens, and a run may name thousands.
    for special, group in itertools.groupby(new, lambda name: name in frame):
        tokenizer.add_tokens([AddedToken(name, special=special, normalized=False) for name in group], special)


def add_control_tokens(tokenizer: "PreTrainedTokenizerBase", names: Sequence[str]) -> None:
    tokenizer.add_tokens([AddedToken(name, special=True, normalized=False) for name in names], True)


def allow_in_text(tokenizer: "PreTrainedTokenizerBase", names: Collection[str], template: str | None) -> None:
    """Let rows spell these special tokens, except those that mark turns. The saved tokenizer remembers them."""
    frame = _frame_of_turns(tokenizer, template)
    ends = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token)
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    wanted = {*tokenizer.init_kwargs.pop(TOKENS_IN_TEXT, ()), *names}
    if allowed := sorted(name for name in wanted & special if name not in frame and name not in ends):
        tokenizer.init_kwargs[TOKENS_IN_TEXT] = allowed


def add_as_first_release(tokenizer: "PreTrainedTokenizerBase", names: Sequence[str]) -> None:
    """Add them all as special tokens. But it never trained on an ordinary token as one, so those stay."""
    added = tokenizer.get_added_vocab()
    ordinary = {name for name in names if _listed_id(tokenizer, name) is not None and name not in added}
    changed = [name for name in names if name not in ordinary or not _is_one_token(tokenizer, name)]
    tokenizer.add_tokens(changed, special_tokens=True)


def _listed_id(tokenizer: "PreTrainedTokenizerBase", name: str) -> int | None:
    index = tokenizer.convert_tokens_to_ids(name)
    return index if index is not None and tokenizer.convert_ids_to_tokens(index) == name else None


def _is_one_token(tokenizer: "PreTrainedTokenizerBase", name: str) -> bool:
    """A vocabulary may list a token that no text ever becomes. The others may need a word to follow on."""
    if (index := find_token(tokenizer, name)) is None:
        return False
    encoded = (tokenizer.encode(before + name, add_special_tokens=False) for before in ("", "\n", "1"))
    return tokenizer.decode([index]) != name or any(index in ids for ids in encoded)


def _frame_of_turns(tokenizer: "PreTrainedTokenizerBase", template: str | None) -> str:
    """What the template writes around a plain conversation. If it refuses one, its own text stands in."""
    turns = [{"role": role, "content": "-"} for role in ("system", "user", "assistant", "user")]
    for messages in (turns, turns[1:]) if template else ():
        # A template may raise anything, and preparing the data explains that.
        with contextlib.suppress(Exception):
            return tokenizer.apply_chat_template(
                messages, chat_template=template, add_generation_prompt=True, tokenize=False
            )
    return template or ""
