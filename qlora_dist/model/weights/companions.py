"""The files beside a base's weights that a stand-alone model takes over, as long as they are still true of it."""

import fnmatch
import logging
import shutil
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from qlora_dist.model.source import ModelSource

logger = logging.getLogger(__name__)

# In lower case.
_ALWAYS_TRUE = ("*processor_config.json", "licen[cs]e*", "notice*", "use_policy*")
_OF_THE_VOCABULARY = (
    "*.model",
    "*.tiktoken",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)
# Readers take the prompt's form from these, and ignore the saved template.
_OF_THE_TEMPLATE_TOO = ("chat_template.json", "tekken.json", "tokenizer.model.v*")


def copy_companions(
    folder: Path,
    source: ModelSource,
    tokenizer: PreTrainedTokenizerBase,
    template: str | dict[str, str] | None,
) -> None:
    """Copy them into `folder`, whose model has this tokenizer and chat template. Say which are left out."""
    published = source.published_tokenizer
    has_same_tokens = all(
        getattr(tokenizer, part) == getattr(published, part) for part in ("vocab", "special_tokens_map")
    )
    is_true = {
        _ALWAYS_TRUE: True,
        _OF_THE_VOCABULARY: has_same_tokens,
        _OF_THE_TEMPLATE_TOO: has_same_tokens and template == published.chat_template,
    }
    if source.settings.trust_remote_code:
        is_true["*.py",] = True
    outdated = []
    for name in source.file_names():
        verdicts = [it for patterns, it in is_true.items() if _matches(name, patterns)]
        if not verdicts or (folder / name).exists():
            continue
        if not all(verdicts):
            outdated.append(name)
        elif path := source.file(name):
            shutil.copyfile(path, folder / name)
    if outdated:
        logger.info(f"The base's {', '.join(outdated)} don't fit these tokens or this template: left out.")


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name.lower(), pattern) for pattern in patterns)
