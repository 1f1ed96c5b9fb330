"""Writes a stand-alone model a block at a time, in its base's layout, with its configs and tokenizer.

It also finds the tokens whose rows must be trained and saved: those a run adds, and those the base never learned.
"""

import copy
import fnmatch
import itertools
import logging
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion

from qlora_dist.errors import InputError
from qlora_dist.models.load import WeightReader
from qlora_dist.models.skeleton import has_score_head, vocabulary_layer_names
from qlora_dist.models.source import ModelSource
from qlora_dist.runtime.files import json_bytes

logger = logging.getLogger(__name__)

# Patterns of file names, in lower case.
_ALWAYS_COPIED_FILES = ("*processor_config.json", "licen[cs]e*", "notice*", "use_policy*")
_VOCABULARY_FILES = (
    "*.model",
    "*.tiktoken",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)
# Readers take the prompt's form from these, and ignore the saved template.
_TEMPLATE_FILES = ("chat_template.json", "tekken.json", "tokenizer.model.v*")

_SHARD_BYTES = 2**30

_SAMPLED_ROWS = 1024
# Rows of the head that were never a target all get the same push, and end up pointing the same way.
_SAME_DIRECTION = 0.999
_NEAR_ZERO = 0.01


def copy_auxiliary_files(
    folder: Path,
    source: ModelSource,
    tokenizer: PreTrainedTokenizerBase,
    template: str | dict[str, str] | None,
) -> None:
    """Copy the base's licence, processor and vocabulary files, as far as they fit this tokenizer and template."""
    published = source.published_tokenizer
    has_same_tokens = all(
        getattr(tokenizer, part) == getattr(published, part) for part in ("vocab", "special_tokens_map")
    )
    is_true = {
        _ALWAYS_COPIED_FILES: True,
        _VOCABULARY_FILES: has_same_tokens,
        _TEMPLATE_FILES: has_same_tokens and template == published.chat_template,
    }
    if source.settings.trust_remote_code:
        is_true["*.py",] = True
    outdated = []
    for name in source.file_names():
        verdicts = [it for patterns, it in is_true.items() if _matches_any_glob(name, patterns)]
        if not verdicts or (folder / name).exists():
            continue
        if not all(verdicts):
            outdated.append(name)
        elif path := source.file(name):
            shutil.copyfile(path, folder / name)
    if outdated:
        logger.info(f"The base's {', '.join(outdated)} don't fit these tokens or this template: left out.")


def _matches_any_glob(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name.lower(), pattern) for pattern in patterns)


def stored_names_by_block(skeleton: PreTrainedModel) -> Iterator[list[str]]:
    """Yield a saved model's tensor names, each block's together. A tied tensor has only its first."""
    first_names: dict[int, str] = {}
    for name, tensor in skeleton.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), name)
    for _, names in itertools.groupby(
        first_names.values(), key=lambda name: re.sub(r"(\.\d+\.).*", r"\1", name)
    ):
        yield list(names)


class WeightWriter:
    """Writes a model's weights as safetensors shards, under its base's keys."""

    def __init__(self, folder: Path, skeleton: PreTrainedModel, base: WeightReader) -> None:
        self._folder, self._skeleton, self._base = folder, skeleton, base
        self._keys = dict(base.keys)
        # A head's bias may have two names, and the base only one of them.
        state = skeleton.state_dict(keep_vars=True)
        biases = {it: base.keys[name] for name, it in state.items() if it.ndim == 1 and name in base.keys}
        self._keys |= {
            name: biases[it] for name, it in state.items() if it in biases and name not in base.keys
        }
        self._waiting: dict[str, Tensor] = {}
        self._shards: list[list[str]] = []
        self._bytes = 0

    def add(self, tensors: dict[str, Tensor]) -> None:
        """Write tensors that have the model's own names. Experts that the base had apart are split again."""
        keys = self._keys
        converted = {name: tensor for name, tensor in tensors.items() if name not in keys}
        renamed = {keys[name]: tensor for name, tensor in tensors.items() if name in keys}
        self._buffer_tensors(renamed | revert_weight_conversion(self._skeleton, converted))

    def _buffer_tensors(self, tensors: dict[str, Tensor]) -> None:
        self._waiting |= tensors
        if sum(tensor.nbytes for tensor in self._waiting.values()) >= _SHARD_BYTES // 2:
            self._write_shard()

    def _write_shard(self) -> None:
        if self._waiting:
            # The pieces of a split tensor are views of one storage, which safetensors refuses.
            tensors = {
                name: t.clone(memory_format=torch.contiguous_format) if _is_storage_view(t) else t
                for name, t in self._waiting.items()
            }
            _save_with_default_permissions(tensors, self._folder / f"{len(self._shards)}.safetensors")
            self._shards.append(list(tensors))
            self._bytes += sum(tensor.nbytes for tensor in tensors.values())
            self._waiting = {}

    def close(self) -> None:
        """Add the base's tensors that the model doesn't load, as they are, and name the files."""
        for key in self._base.unused_keys():
            self._buffer_tensors({key: self._base.files.copy(key)})
        self._write_shard()
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        for number, names in enumerate(self._shards):
            file = "model.safetensors" if count == 1 else f"model-{number + 1:05d}-of-{count:05d}.safetensors"
            (self._folder / f"{number}.safetensors").rename(self._folder / file)
            weight_map |= dict.fromkeys(names, file)
        if count > 1:
            index = {"metadata": {"total_size": self._bytes}, "weight_map": weight_map}
            (self._folder / "model.safetensors.index.json").write_bytes(json_bytes(index))


def _save_with_default_permissions(tensors: dict[str, Tensor], path: Path) -> None:
    """Save a file with the usual mode. safetensors' temporary file lets only its owner read it."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata={"format": "pt"})
    if path.stat().st_mode != mode:
        path.chmod(mode)


def _is_storage_view(tensor: Tensor) -> bool:
    return not tensor.is_contiguous() or tensor.nbytes != tensor.untyped_storage().nbytes()


def build_generation_config(source: ModelSource, stop_token_ids: Sequence[int]) -> GenerationConfig:
    """Return the published generation config, which now also stops where the training answers stopped."""
    published = source.file("generation_config.json")
    generation = (
        GenerationConfig.from_pretrained(published.parent)
        if published
        else GenerationConfig.from_model_config(source.config)
    )
    known = generation.eos_token_id
    known = [known] if isinstance(known, int) else known or []
    generation.eos_token_id = list(dict.fromkeys([*stop_token_ids, *known])) or None
    return generation


def save_configs(
    folder: Path,
    skeleton: PreTrainedModel,
    source: ModelSource,
    stop_token_ids: Sequence[int],
    pad_token_id: int | None = None,
) -> None:
    """A language model needs the stop tokens, and a reward model the padding token, by which it finds a text's end."""
    config = copy.deepcopy(skeleton.config)
    config.architectures = [type(skeleton).__name__]
    if has_score_head(skeleton):
        config.get_text_config().pad_token_id = pad_token_id
        config.save_pretrained(folder)
        return
    config.save_pretrained(folder)
    # save_pretrained refuses the contradictory sampling settings that many published models have.
    build_generation_config(source, stop_token_ids).to_json_file(folder / "generation_config.json")


def save_tokenizer(
    folder: Path, tokenizer: PreTrainedTokenizerBase, chat_template: str | dict[str, str] | None
) -> None:
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)


def tokenizer_files(
    tokenizer: PreTrainedTokenizerBase, chat_template: str | dict[str, str] | None
) -> dict[str, bytes]:
    """Return the content of each file that `save_tokenizer` writes, by its path in the folder."""
    with tempfile.TemporaryDirectory() as scratch:
        save_tokenizer(Path(scratch), tokenizer, chat_template)
        paths = filter(Path.is_file, Path(scratch).rglob("*"))
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in paths}


def config_with_vocab_size(config: PreTrainedConfig, vocab_size: int) -> PreTrainedConfig:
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


def detect_untrained_tokens(
    reader: WeightReader, skeleton: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, used: Collection[int]
) -> list[int]:
    """Return the added tokens among `used` whose embedding or LM head rows show that the base never learned them."""
    names = vocabulary_layer_names(skeleton)
    embedding_name, head_name = f"{names[0]}.weight", f"{names[-1]}.weight"
    embedding = reader.read_tensor(embedding_name if embedding_name in reader else head_name)
    head = reader.read_tensor(head_name) if head_name in reader else embedding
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
