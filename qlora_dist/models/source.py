"""A base model as it is published: its config, its tokenizer and its weight files."""

import contextlib
import functools
import itertools
import json
import logging
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, is_offline_mode, list_repo_files, try_to_load_from_cache
from tokenizers import AddedToken

from qlora_dist.config.model import TRAINED_TOKENS_CONFIG_KEY, ModelSettings
from qlora_dist.errors import ExplainedError, InputError
from qlora_dist.models.reward_config import refuse_sequence_classifier, with_score_head
from qlora_dist.runtime.hub import HubOutage, lookup_once_per_job, raise_if_hub_outage
from qlora_dist.runtime.logs import summarize_error

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_WEIGHTS_FILE, _WEIGHTS_INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
)
_OLDER_VOCABULARIES = ("tokenizer.model", "vocab.json", "merges.txt")


@dataclass(eq=False)
class ModelSource:
    """A base model in a folder or on the hub. Its weight files are downloaded only on request."""

    settings: ModelSettings
    run_tokenizer: Any = None
    """Set by a run whose tokenizer is not the published one."""
    template_tokens: tuple[str, ...] = ()
    """The tokens that the run adds because its chat template marks turns with them."""
    new_stop_token_ids: tuple[int, ...] = ()
    """The ids of those that end a completion. They start as EOS, so the model knows at once where they go."""

    @functools.cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        self.file(_CONFIG, required=True)
        with self._explaining_load_errors("config", _CONFIG):
            config = AutoConfig.from_pretrained(**self.from_pretrained_kwargs)
        if self.settings.has_score_head is False:
            refuse_sequence_classifier(config, self.settings.base_model)
        return with_score_head(config, self.settings.base_model) if self.settings.has_score_head else config

    @property
    def tokenizer(self) -> Any:
        return self.published_tokenizer if self.run_tokenizer is None else self.run_tokenizer

    @functools.cached_property
    def published_tokenizer(self) -> Any:
        if not (self._is_folder or self._is_downloaded):
            # transformers takes a file that an outage withholds for one that the model doesn't have.
            for name in _TOKENIZER_FILES + (() if self.file("tokenizer.json") else _OLDER_VOCABULARIES):
                self.file(name)
        try:
            tokenizer = self._load_tokenizer(local_files_only=False)
        except HubOutage as outage:
            if not self._is_downloaded:
                raise
            logger.warning(f"{outage.cause} The one in the cache is used.")
            tokenizer = self._load_tokenizer(local_files_only=True)
        check_tokenizer_not_empty(tokenizer, self.settings.base_model)
        return tokenizer

    def _load_tokenizer(self, *, local_files_only: bool) -> Any:
        from transformers import AutoTokenizer

        config = self.config
        with self._explaining_load_errors("tokenizer", "tokenizer_config.json"):
            return AutoTokenizer.from_pretrained(
                config=config, local_files_only=local_files_only, **self.from_pretrained_kwargs
            )

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocab_size(self) -> int:
        """The embedding's number of rows, with any that the run's new tokens need."""
        rows = [self.config.get_text_config().vocab_size, *(token + 1 for token in self.named_token_ids)]
        # A published tokenizer may know more tokens than the embedding has rows.
        if self.run_tokenizer is not None and len(self.run_tokenizer) > len(self.published_tokenizer):
            rows.append(len(self.run_tokenizer))
        return max(rows)

    @property
    def named_token_ids(self) -> list[int]:
        found = (
            find_token_id(self.tokenizer, name)
            for name in (*self.settings.named_tokens, *self.template_tokens)
        )
        return [token for token in found if token is not None]

    def weight_files(self) -> list[Path]:
        """Return the safetensors files, downloaded if they aren't in the cache."""
        model = self.settings.base_model
        # What is there already comes first: without a network, the hub is asked again and again.
        for name in sorted(
            (_WEIGHTS_FILE, _WEIGHTS_INDEX_FILE), key=lambda name: not (self._folder / name).is_file()
        ):
            if path := self._find_or_download(name, needs_hub=True):
                names = [name] if name == _WEIGHTS_FILE else _shard_names(path)
                return [shard for name in names if (shard := self.file(name, required=True))]
        raise InputError(
            f"{model} has no safetensors weights. Pickled ones can run code, and aren't loaded.",
            "Use a revision that has safetensors, or, if you trust the model, load it with transformers"
            " and write it again with save_pretrained.",
        )

    def file_names(self) -> list[str]:
        """List the files at the model's top level or, if the hub doesn't answer, those in the cache."""
        names = {path.name for path in self._folder.iterdir() if path.is_file()}
        try:
            if not (self._is_folder or is_offline_mode()):
                names |= set(list_repo_files(self.settings.base_model, revision=self._folder.name))
        except Exception as error:  # Each release of the hub's client raises those of another HTTP library.
            logger.warning(
                f"The hub lists no files ({type(error).__name__}), so only those in the cache are known."
            )
        return sorted(name for name in names if "/" not in name)

    def file(self, name: str, *, required: bool = False) -> Path | None:
        """Return the local path of one of the model's files, downloaded if need be. None if it has no such file."""
        path = self._find_or_download(name, needs_hub=required)
        if path or not required:
            return path
        raise self._missing_file_error(name, is_adapter=name == _CONFIG and bool(self.file(_ADAPTER_CONFIG)))

    def _missing_file_error(self, name: str, *, is_adapter: bool) -> InputError:
        model = self.settings.base_model
        if is_adapter:
            return InputError(f"{model} is an adapter, not a model.", "Give its base model as --base_model.")
        return InputError(
            f"{model} has no {name}.", "Give the folder or hub name of a whole transformers model."
        )

    @functools.cached_property
    def _folder(self) -> Path:
        """The model's folder: the user's, or the cache's for one commit, so that a push can't mix two models."""
        if self._is_folder:
            return Path(self.settings.base_model).expanduser()
        revision = self.settings.revision or "main"
        commit = lookup_once_per_job(
            f"{self.settings.base_model}@{revision}", lambda: self._snapshot_folder(revision).name
        )
        folder = self._snapshot_folder(commit)
        if commit != revision:
            _write_hub_cache_ref(folder, revision)
        return folder

    def _snapshot_folder(self, revision: str) -> Path:
        try:
            config = self._download(_CONFIG, revision, needs_hub=True)
        except HubOutage:
            # The hub's client turns to the cache by itself, but its older releases only after some faults.
            cached = try_to_load_from_cache(self.settings.base_model, _CONFIG, revision=revision)
            if not isinstance(cached, str):
                raise
            config = Path(cached)
        if config:
            return config.parent
        raise self._missing_file_error(
            _CONFIG, is_adapter=bool(self._download(_ADAPTER_CONFIG, revision, needs_hub=True))
        )

    @property
    def _is_downloaded(self) -> bool:
        """Whether the cache can serve a run without the hub."""
        return (self._folder / _TOKENIZER_FILES[0]).is_file() and any(self._folder.glob("*.safetensors"))

    def _find_or_download(self, name: str, *, needs_hub: bool) -> Path | None:
        if (self._folder / name).is_file():
            return self._folder / name
        model = self.settings.base_model
        # The cache also remembers which files a commit lacks.
        if self._is_folder or try_to_load_from_cache(model, name, revision=self._folder.name) is not None:
            return None
        try:
            return self._download(name, self._folder.name, needs_hub=needs_hub)
        except HubOutage as outage:
            if needs_hub or not self._is_downloaded:
                raise
            logger.warning(
                f"{outage.cause} The rest is in the cache, so {model} is taken to have no such file."
            )
            return None

    def _download(self, name: str, revision: str | None, *, needs_hub: bool) -> Path | None:
        """Download a file. Return None if the model lacks it or, without `needs_hub`, in offline mode."""
        model = self.settings.base_model
        try:
            return Path(hf_hub_download(model, name, revision=revision))
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:
            raise_if_hub_outage(error, f"download {name} of {model}")
            if isinstance(error, hub_errors.LocalEntryNotFoundError) and not needs_hub:
                return None
            raise _download_error(error, model, name, revision) from None

    @property
    def _is_folder(self) -> bool:
        return Path(self.settings.base_model).expanduser().is_dir()

    @property
    def from_pretrained_kwargs(self) -> dict[str, Any]:
        """The keyword arguments for transformers' `from_pretrained`."""
        return {
            "pretrained_model_name_or_path": str(self._folder)
            if self._is_folder
            else self.settings.base_model,
            "revision": None if self._is_folder else self._folder.name,
            "trust_remote_code": self.settings.trust_remote_code,
        }

    @contextlib.contextmanager
    def _explaining_load_errors(self, what: str, described_in: str) -> Iterator[None]:
        model = self.settings.base_model
        try:
            yield
        except Exception as error:
            raise_if_hub_outage(error, f"download the {what} of {model}")
            if not isinstance(error, OSError | ValueError):
                raise
            if not self.settings.trust_remote_code and _needs_remote_code(self.file(described_in)):
                raise InputError(
                    f"{model} comes with its own Python code.",
                    "Read that code, and if you trust it, add --trust_remote_code true.",
                ) from None
            raise InputError(
                f"Can't load the {what} of {model}: {str(error).strip().splitlines()[0]}",
                "Check that its files are whole, and that this version of transformers knows the model.",
            ) from None


def open_model(settings: ModelSettings) -> ModelSource:
    return ModelSource(settings)


def _download_error(error: Exception, model: str, name: str, revision: str | None) -> ExplainedError:
    if isinstance(error, hub_errors.GatedRepoError):
        return InputError(
            f"{model} is gated.",
            f"Accept its terms at https://huggingface.co/{model}, then run `hf auth login` or set HF_TOKEN.",
        )
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return InputError(f"{model} has no revision {revision}.", "Check --revision.")
    if isinstance(error, hub_errors.LocalEntryNotFoundError):
        return InputError(
            f"{model} is not a folder, its {name} isn't in the cache, and the hub doesn't give it.",
            f"Check the name. Without a network, run `hf download {model}` elsewhere and share HF_HOME.",
        )
    if isinstance(error, hub_errors.HFValidationError | hub_errors.HfHubHTTPError):
        return InputError(
            f"{model} is neither a folder nor a model that the hub gives you.",
            "Check the spelling. For a private model, run `hf auth login` or set HF_TOKEN.",
        )
    return ExplainedError(
        f"Can't download {name} of {model}: {summarize_error(error)}",
        "Check the network, and that HF_HOME is a writable disk with room for the model. Then run the same command.",
    )


def _write_hub_cache_ref(snapshot: Path, revision: str) -> None:
    """Record a revision's commit in this node's cache, for a later run offline. Another node may have resolved it."""
    ref = snapshot.parents[1] / "refs" / revision
    with contextlib.suppress(OSError):
        if not ref.exists() or ref.read_text() != snapshot.name:
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(snapshot.name)


def _needs_remote_code(path: Path | None) -> bool:
    """Whether a config or a tokenizer's config points to classes in the model's own Python files."""
    try:
        return path is not None and "auto_map" in json.loads(path.read_bytes())
    except (ValueError, TypeError):
        return False


def _shard_names(index: Path) -> list[str]:
    try:
        names = sorted({os.fspath(name) for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{index} is not an index of weight files.", "Download or copy it again.") from None
    if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise InputError(
            f"{index} names {outside[0]}, outside the model's folder.", "Use a model that is whole."
        )
    return names


def check_tokenizer_not_empty(tokenizer: "PreTrainedTokenizerBase", model: str) -> None:
    """Refuse what transformers makes of a folder without tokenizer files: special tokens, and no more."""
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{model} has no tokenizer.", "Save one beside the weights.")


def find_token_id(tokenizer: "PreTrainedTokenizerBase", name: str) -> int | None:
    """Return the id of the token whose text is `name` or, failing that, which the vocabulary spells so."""
    listed = find_vocab_entry(tokenizer, name)
    if listed is not None and tokenizer.decode([listed]) == name:
        return listed
    alone = tokenizer.encode(name, add_special_tokens=False)
    return alone[0] if len(alone) == 1 and tokenizer.decode(alone).strip() == name else listed


def add_named_tokens(
    tokenizer: "PreTrainedTokenizerBase", names: Sequence[str], template: str | None
) -> None:
    """Make one token of each name, and leave those that are one already as they are.

    Only a token with which the chat `template` marks turns becomes special: a server drops those from completions.
    """
    frame = _render_template_markup(tokenizer, template)
    new = [name for name in names if not is_one_token(tokenizer, name)]
    # Each call rebuilds the tokenizer's search for added tokens, and a run may name thousands.
    for special, group in itertools.groupby(new, lambda name: name in frame):
        tokenizer.add_tokens([AddedToken(name, special=special, normalized=False) for name in group], special)


def add_control_tokens(tokenizer: "PreTrainedTokenizerBase", names: Sequence[str]) -> None:
    tokenizer.add_tokens([AddedToken(name, special=True, normalized=False) for name in names], True)


def allow_special_tokens_in_text(
    tokenizer: "PreTrainedTokenizerBase", names: Collection[str], template: str | None
) -> None:
    """Let rows spell these special tokens, except those that mark turns. The saved tokenizer remembers them."""
    frame = _render_template_markup(tokenizer, template)
    ends = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token)
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    wanted = {*tokenizer.init_kwargs.pop(TRAINED_TOKENS_CONFIG_KEY, ()), *names}
    if allowed := sorted(name for name in wanted & special if name not in frame and name not in ends):
        tokenizer.init_kwargs[TRAINED_TOKENS_CONFIG_KEY] = allowed


def find_vocab_entry(tokenizer: "PreTrainedTokenizerBase", name: str) -> int | None:
    index = tokenizer.convert_tokens_to_ids(name)
    return index if index is not None and tokenizer.convert_ids_to_tokens(index) == name else None


def is_one_token(tokenizer: "PreTrainedTokenizerBase", name: str) -> bool:
    """Whether text can encode to `name` as one token. A vocabulary may list one that no text ever becomes."""
    if (index := find_token_id(tokenizer, name)) is None:
        return False
    # Some tokens need a word to follow on.
    encoded = (tokenizer.encode(before + name, add_special_tokens=False) for before in ("", "\n", "1"))
    return tokenizer.decode([index]) != name or any(index in ids for ids in encoded)


def _render_template_markup(tokenizer: "PreTrainedTokenizerBase", template: str | None) -> str:
    """Return what the chat template writes around a plain conversation or, if it refuses one, its own text."""
    turns = [{"role": role, "content": "-"} for role in ("system", "user", "assistant", "user")]
    for messages in (turns, turns[1:]) if template else ():
        # A template may raise anything, and preparing the data explains that.
        with contextlib.suppress(Exception):
            return tokenizer.apply_chat_template(
                messages, chat_template=template, add_generation_prompt=True, tokenize=False
            )
    return template or ""
