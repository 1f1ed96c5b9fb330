"""What makes a model a reward model: a sequence classifier's config with one label, and its padding token."""

import copy
from typing import TYPE_CHECKING

from qlora_dist.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_CLASS_ENDING = "ForSequenceClassification"


def is_sequence_classifier(config: "PreTrainedConfig") -> bool:
    """Whether the checkpoint was saved from a class that gives scores, in transformers or in its own code."""
    own = remote_classifier_name(config)
    return any(name.endswith(_CLASS_ENDING) or name == own for name in config.architectures or ())


def remote_classifier_name(config: "PreTrainedConfig") -> str | None:
    """The classifier that the model's own Python code has, if it has one."""
    reference = (getattr(config, "auto_map", None) or {}).get(f"AutoModel{_CLASS_ENDING}")
    return reference and reference.rpartition(".")[2]


def require_one_label(labels: int, model: object) -> None:
    if labels != 1:
        raise InputError(
            f"{model} is a classifier with {labels} labels, and a reward model gives one score.",
            "Give a model with one label. To reward by a classifier, write a function that calls it.",
        )


def with_score_head(config: "PreTrainedConfig", model: str) -> "PreTrainedConfig":
    """Returns the config of the reward model that has this model's decoder."""
    from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING as CLASSIFIERS

    if is_sequence_classifier(config):
        require_one_label(config.num_labels, model)
        return config
    if type(config) not in CLASSIFIERS:
        raise InputError(
            f"transformers has no sequence-classification class for {config.model_type}, so nothing could load"
            f" a reward model made from {model}.",
            "Give a model of another family, such as Llama, Qwen, Mistral or Gemma 3. The policy that it rewards"
            " may be of any.",
        )
    config = copy.deepcopy(config)
    config.architectures, config.num_labels = [CLASSIFIERS[type(config)].__name__], 1
    return config


def refuse_sequence_classifier(config: "PreTrainedConfig", model: str) -> None:
    if is_sequence_classifier(config):
        raise InputError(
            f"{model} is a reward model or a classifier, which has no head that writes text.",
            "Give a language model. `reward` trains a reward model further, and grpo takes one as --reward_funcs.",
        )


def choose_pad_token(config: "PreTrainedConfig", tokenizer: "PreTrainedTokenizerBase", template: str) -> str:
    """Chooses the token that a reward model's tokenizer pads with. transformers scores the last other one.

    An adapter can't change its base's config, so the config's comes first. Where that has none, transformers scores
    a lone text's very last token, and a padded batch agrees only if no text ends in the pad token.
    """
    text = config.get_text_config()
    special = {
        index: token.content
        for index, token in sorted(tokenizer.added_tokens_decoder.items())
        if token.special and index < text.vocab_size
    }
    if (named := getattr(text, "pad_token_id", None)) in special:
        return special[named]
    spare = sorted(special.values(), key=lambda token: "pad" not in token.lower())
    candidates = filter(None, (tokenizer.pad_token, tokenizer.unk_token, *spare))
    usable = (it for it in candidates if it in spare and it != tokenizer.eos_token and it not in template)
    return next(usable, tokenizer.eos_token)
