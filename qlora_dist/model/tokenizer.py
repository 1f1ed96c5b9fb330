"""A run's tokenizer: the one that it starts from, with the tokens that it adds."""

from typing import TYPE_CHECKING

from qlora_dist.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def refuse_empty(tokenizer: "PreTrainedTokenizerBase", model: str) -> None:
    """Refuse what transformers makes of a folder without tokenizer files: special tokens, and no more."""
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{model} has no tokenizer.", "Save one beside the weights.")


def add_named_tokens(tokenizer: "PreTrainedTokenizerBase", names: list[str]) -> None:
    """Add the tokens of --train_tokens."""
    tokenizer.add_tokens([*names], special_tokens=True)
