"""A base model as it is published: its config and tokenizer at once, its weight files only on request."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download

from qlora_dist.config.model import ModelSettings
from qlora_dist.errors import ExplainedError, InputError
from qlora_dist.model.tokenizer import add_named_tokens, refuse_empty

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class ModelSource:
    settings: ModelSettings

    @functools.cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        self.file(_CONFIG, required=True)
        with self._explained("config", _CONFIG):
            return AutoConfig.from_pretrained(**self._options)

    @functools.cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        config = self.config
        with self._explained("tokenizer", "tokenizer_config.json"):
            tokenizer = AutoTokenizer.from_pretrained(config=config, **self._options)
        refuse_empty(tokenizer, self.settings.base_model)
        add_named_tokens(tokenizer, self.settings.named_tokens)
        return tokenizer

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocab_size(self) -> int:
        """Rows of the embedding, with any that the run's new tokens need."""
        return max([self.config.get_text_config().vocab_size, *(token + 1 for token in self.named_token_ids)])

    @property
    def named_token_ids(self) -> list[int]:
        return [self.tokenizer.convert_tokens_to_ids(token) for token in self.settings.named_tokens]

    def weight_files(self) -> list[Path]:
        """The safetensors files, downloaded if they aren't in the cache."""
        model = self.settings.base_model
        # What is there already comes first: without a network, the hub is asked again and again.
        for name in sorted((_SINGLE, _INDEX), key=lambda name: not (self._folder / name).is_file()):
            if path := self._fetch(name, needs_answer=True):
                names = [name] if name == _SINGLE else _shard_names(path)
                return [shard for name in names if (shard := self.file(name, required=True))]
        raise InputError(
            f"{model} has no safetensors weights. Pickled ones can run code, and aren't loaded.",
            "Use a revision that has safetensors, or, if you trust the model, load it with transformers"
            " and write it again with save_pretrained.",
        )

    def file(self, name: str, *, required: bool = False) -> Path | None:
        path = self._fetch(name, needs_answer=required)
        if path or not required:
            return path
        raise self._lacks(name, is_adapter=name == _CONFIG and bool(self.file(_ADAPTER_CONFIG)))

    def _lacks(self, name: str, *, is_adapter: bool) -> InputError:
        model = self.settings.base_model
        if is_adapter:
            return InputError(f"{model} is an adapter, not a model.", "Give its base model as --base_model.")
        return InputError(
            f"{model} has no {name}.", "Give the folder or hub name of a whole transformers model."
        )

    @functools.cached_property
    def _folder(self) -> Path:
        """The user's, or the cache's for one commit, so that a push to the hub can't mix two models."""
        if self._is_folder:
            return Path(self.settings.base_model).expanduser()
        revision = self.settings.revision
        if config := self._download(_CONFIG, revision, needs_answer=True):
            return config.parent
        raise self._lacks(
            _CONFIG, is_adapter=bool(self._download(_ADAPTER_CONFIG, revision, needs_answer=False))
        )

    def _fetch(self, name: str, *, needs_answer: bool) -> Path | None:
        if (self._folder / name).is_file():
            return self._folder / name
        return None if self._is_folder else self._download(name, self._folder.name, needs_answer=needs_answer)

    def _download(self, name: str, revision: str | None, *, needs_answer: bool) -> Path | None:
        """None if the model has no such file or, without `needs_answer`, if the hub can't be asked."""
        model = self.settings.base_model
        try:
            return Path(hf_hub_download(model, name, revision=revision))
        except hub_errors.GatedRepoError:
            cause = f"{model} is gated."
            fix = f"Accept its terms at https://huggingface.co/{model}, then"
            fix += " run `hf auth login` or set HF_TOKEN."
        except hub_errors.RevisionNotFoundError:
            cause, fix = f"{model} has no revision {revision}.", "Check --revision."
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except hub_errors.LocalEntryNotFoundError:
            if not needs_answer:
                return None
            cause = f"{model} is not a folder, its {name} isn't in the cache, and the hub doesn't give it."
            fix = f"Check the name. Without a network, run `hf download {model}` elsewhere and share HF_HOME."
        except (hub_errors.HFValidationError, hub_errors.HfHubHTTPError):
            cause = f"{model} is neither a folder nor a model that the hub gives you."
            fix = "Check the spelling. For a private model, run `hf auth login` or set HF_TOKEN."
        except OSError as error:
            raise ExplainedError(
                f"Can't download {name} of {model}: {error}",
                "Point HF_HOME at a writable disk with room for the model, and run the same command again.",
            ) from None
        raise InputError(cause, fix)

    @property
    def _is_folder(self) -> bool:
        return Path(self.settings.base_model).expanduser().is_dir()

    @property
    def _options(self) -> dict[str, Any]:
        """For transformers' `from_pretrained`."""
        return {
            "pretrained_model_name_or_path": str(self._folder)
            if self._is_folder
            else self.settings.base_model,
            "revision": None if self._is_folder else self._folder.name,
            "trust_remote_code": self.settings.trust_remote_code,
        }

    @contextlib.contextmanager
    def _explained(self, what: str, described_in: str) -> Iterator[None]:
        model = self.settings.base_model
        try:
            yield
        except (OSError, ValueError) as error:
            if not self.settings.trust_remote_code and _names_own_code(self.file(described_in)):
                raise InputError(
                    f"{model} comes with its own Python code.",
                    "Read that code, and if you trust it, add --trust_remote_code true.",
                ) from None
            raise InputError(
                f"Can't load the {what} of {model}: {str(error).strip().splitlines()[0]}",
                "Check that its files are whole, and that this version of transformers knows the model.",
            ) from None


def _names_own_code(path: Path | None) -> bool:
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


def open_model(settings: ModelSettings) -> ModelSource:
    return ModelSource(settings)
