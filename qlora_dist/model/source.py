"""A base model as it is published: its config and tokenizer at once, its weight files only on request."""

import contextlib
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download

from qlora_dist.config.model import ModelSettings
from qlora_dist.errors import InputError

_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class ModelSource:
    settings: ModelSettings

    @functools.cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        self.file("config.json", required=True)
        with self._explained("config"):
            return AutoConfig.from_pretrained(self.settings.base_model, **self._options)

    @functools.cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        config = self.config
        with self._explained("tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(
                self.settings.base_model, config=config, **self._options
            )
        # With no tokenizer files, transformers makes one that knows only its special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise InputError(f"{self.settings.base_model} has no tokenizer.", "Save one beside the weights.")
        return tokenizer

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    def weight_files(self) -> list[Path]:
        """The safetensors files, downloaded if they aren't in the cache."""
        if single := self.file("model.safetensors"):
            return [single]
        if index := self.file(_INDEX):
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return [path for name in names if (path := self.file(name, required=True))]
        raise InputError(
            f"{self.settings.base_model} has no safetensors weights. Pickled ones can run code, and aren't loaded.",
            "Use a revision that has safetensors, or, if you trust the model, load it with transformers"
            " and write it again with save_pretrained. Offline, download the weights first.",
        )

    def file(self, name: str, *, required: bool = False) -> Path | None:
        model = self.settings.base_model
        path = Path(model).expanduser() / name if self._is_folder else self._download(name, required)
        if path is not None and path.is_file():
            return path
        if not required:
            return None
        if name == "config.json" and self.file("adapter_config.json"):
            raise InputError(f"{model} is an adapter, not a model.", "Give its base model as --base_model.")
        raise InputError(
            f"{model} has no {name}.", "Give the folder or hub name of a whole transformers model."
        )

    def _download(self, name: str, required: bool) -> Path | None:
        model, revision = self.settings.base_model, self.settings.revision
        try:
            return Path(hf_hub_download(model, name, revision=revision))
        except hub_errors.GatedRepoError:
            cause = f"{model} is gated."
            fix = f"Accept its terms at https://huggingface.co/{model}, then run `hf auth login` or set HF_TOKEN."
        except hub_errors.RevisionNotFoundError:
            cause, fix = f"{model} has no revision {revision}.", "Check --revision."
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except hub_errors.LocalEntryNotFoundError:
            if not required:
                return None
            cause = f"{model} is not a folder, its {name} isn't in the cache, and the hub doesn't give it."
            fix = f"Check the name. Without a network, run `hf download {model}` elsewhere and share HF_HOME."
        except (hub_errors.HFValidationError, hub_errors.HfHubHTTPError):
            cause = f"{model} is neither a folder nor a model that the hub gives you."
            fix = "Check the spelling. For a private model, run `hf auth login` or set HF_TOKEN."
        raise InputError(cause, fix)

    @property
    def _is_folder(self) -> bool:
        return Path(self.settings.base_model).expanduser().is_dir()

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self.settings.revision, "trust_remote_code": self.settings.trust_remote_code}

    @contextlib.contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        model = self.settings.base_model
        try:
            yield
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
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
