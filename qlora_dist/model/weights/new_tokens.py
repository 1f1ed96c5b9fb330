"""Tokens whose embeddings must be trained: those that a run adds, and those that the base never learned."""

import copy
from collections.abc import Collection

import torch.nn.functional as F
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from qlora_dist.errors import InputError
from qlora_dist.model.skeleton import embedding_names
from qlora_dist.model.weights.reader import WeightReader

_SAMPLED_ROWS = 1024
# Rows of the head that were never a target all get the same push, and end up pointing the same way.
_SAME_DIRECTION = 0.999
_NEAR_ZERO = 0.01


def grown_config(config: PreTrainedConfig, vocab_size: int) -> PreTrainedConfig:
    text = config.get_text_config()
    if vocab_size > text.vocab_size and getattr(text, "hidden_size_per_layer_input", None):
        raise InputError(
            "This model's vocabulary can't grow: each layer has an embedding too, which an adapter can't extend.",
            "Spell the new token as one that the tokenizer holds in reserve, such as <unused0>, in the data and in"
            " --train_tokens.",
        )
    config = copy.deepcopy(config)
    config.get_text_config().vocab_size = vocab_size
    return config


def untrained_tokens(
    reader: WeightReader, skeleton: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, used: Collection[int]
) -> list[int]:
    """Those of the tokenizer's added tokens among `used` whose rows show that the base never learned them."""
    embedding_name, head_name = (f"{name}.weight" for name in embedding_names(skeleton))
    embedding = reader.whole(embedding_name if embedding_name in reader else head_name)
    head = reader.whole(head_name) if head_name in reader else embedding
    added = sorted(index for index in tokenizer.added_tokens_decoder if index < len(head))
    peers = [*added[-_SAMPLED_ROWS:], *range(len(tokenizer), len(head))[:_SAMPLED_ROWS]]
    directions = F.normalize(head[peers].float())
    typical = embedding[:: max(1, len(embedding) // _SAMPLED_ROWS)].float().norm(dim=1).median()

    def is_untrained(token: int) -> bool:
        alike = directions @ F.normalize(head[token].float(), dim=0) > _SAME_DIRECTION
        has_twin = any(peers[position] != token for position in alike.nonzero().flatten().tolist())
        # A padding token's embedding is zero on purpose, and it may double as the end of a text.
        is_blank = token != tokenizer.pad_token_id and embedding[token].float().norm() < _NEAR_ZERO * typical
        return has_twin or bool(is_blank)

    return [token for token in added if token in used and is_untrained(token)]
