"""An adapter's folder, from a run or from plain peft: its base model, its tensors and its tokenizer."""

import copy
import dataclasses
import json
import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from qlora_dist.checkpoint.folder import CHECKSUMS_FILE, adapter_digest, expected_adapter_digest
from qlora_dist.checkpoint.format import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    MANIFEST_FILE,
    RunRecord,
    read_run_record,
)
from qlora_dist.checkpoint.migrate import rebuild_legacy_tokenizer
from qlora_dist.config.model import ModelSettings
from qlora_dist.errors import InputError
from qlora_dist.models.load import model_fingerprint
from qlora_dist.models.lora import (
    convert_peft_state_dict,
    retarget_lora_config,
    unbind_lora_config,
    wrap_with_peft,
)
from qlora_dist.models.reward_config import require_one_label
from qlora_dist.models.save import config_with_vocab_size
from qlora_dist.models.skeleton import (
    SCORE_HEAD,
    build_empty_model,
    get_towers,
    is_adapter_tensor,
    strip_peft_name,
    translate_weight_name,
    untied_embeddings,
    vocabulary_layer_names,
)
from qlora_dist.models.source import (
    ModelSource,
    check_tokenizer_not_empty,
    find_token_id,
    open_model,
)
from qlora_dist.models.weight_files import WeightFiles

logger = logging.getLogger(__name__)

MERGE_FILE = "merge.json"
"""In a merged model's folder: what its check measured."""

# With any of these, the adapter is more than a fixed change to the base's weights.
_UNSUPPORTED_OPTIONS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "megatron_config",
    "use_qalora",
)
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_LM_HEAD_NAMES = ("lm_head", "embed_out")
_SCORE_TENSOR = f"base_model.model.{SCORE_HEAD}.weight"
_WRONG_BASE_FIX = "Give the model that the adapter was trained on as --base_model."


@dataclass(frozen=True)
class SavedAdapter:
    """A LoRA adapter opened from a folder, with its run's record if one of our runs trained it."""

    folder: Path
    config: LoraConfig
    record: RunRecord | None
    tensors: dict[str, Tensor]
    """By their names in the file, which they map."""

    @property
    def is_reward_model(self) -> bool:
        return self.config.task_type == "SEQ_CLS"

    def with_score_head(self, weight: Tensor) -> "SavedAdapter":
        """Return a language model's adapter as a reward model's, with this head and nothing of its LM head."""

        def is_kept(name: str) -> bool:
            return set(name.split(".")).isdisjoint(_LM_HEAD_NAMES)

        rows = self.config.trainable_token_indices
        config = dataclasses.replace(
            self.config,
            task_type="SEQ_CLS",
            modules_to_save=list(filter(is_kept, self.config.modules_to_save or ())) or None,
            trainable_token_indices={it: rows[it] for it in filter(is_kept, rows)} or None
            if isinstance(rows, dict)
            else rows,
            ensure_weight_tying=False,
        )
        tensors = {name: it for name, it in self.tensors.items() if is_kept(name)}
        return dataclasses.replace(self, config=config, tensors=tensors | {_SCORE_TENSOR: weight})

    def base_settings(self, base_model: str | None, revision: str | None) -> dict[str, Any]:
        """Return the base model's head, and its name and revision: the adapter's own, unless the user gave others."""
        named = self.config.base_model_name_or_path
        if not (base_model or named):
            raise InputError(f"{self.folder} doesn't name its base model.", "Add --base_model.")
        head = {"has_score_head": self.is_reward_model}
        if base_model in (None, named):
            return {"base_model": named, "revision": revision or self.config.revision, **head}
        return {"base_model": base_model, "revision": revision, **head}

    def refuse_wrong_base(self, source: ModelSource, files: WeightFiles) -> None:
        """Raise unless `source` is the model that the adapter was trained on, as far as can be known."""
        named, given = self.config.base_model_name_or_path, source.settings.base_model
        if self.record:
            expected = self.record.model_fingerprint
        elif named == given:
            return
        elif named and Path(named, "config.json").is_file():
            other = open_model(
                ModelSettings(base_model=named, trust_remote_code=source.settings.trust_remote_code)
            )
            expected = model_fingerprint(other, WeightFiles(other.weight_files(), other.config))
        else:
            logger.warning(
                f"The adapter names {named} as its base. Only the shapes show that {given} is the same."
            )
            return
        found = model_fingerprint(source, files)
        if found != expected:
            part = "config.json" if found.split("-")[0] == expected.split("-")[0] else "weights"
            raise InputError(
                f"{given} is not the base of {self.folder}: it differs in its {part} from {named},"
                " as that was in training.",
                f"{_WRONG_BASE_FIX} If that has changed on the hub since, add its earlier --revision.",
            )

    @property
    def trained_tokens(self) -> list[int]:
        """The ids of the tokens whose own embeddings were trained."""
        rows = self.config.trainable_token_indices or []
        return sorted(
            {index for group in rows.values() for index in group} if isinstance(rows, dict) else rows
        )

    def tensors_renamed_for(self, model: PreTrainedModel) -> dict[str, Tensor]:
        """Return the tensors under `model`'s names. They may be from its text-only class, or its multimodal one."""
        return {translate_weight_name(name, model): tensor for name, tensor in self.tensors.items()}

    def changes_towers(self, model: PreTrainedModel) -> bool:
        """Whether the adapter changes a vision or audio tower. Trained on text alone, adapters there stay zero."""
        towers = get_towers(model)
        return any(
            towers.contains(name) and ".lora_A." not in name and bool(tensor.any())
            for name, tensor in self.tensors_renamed_for(model).items()
        )

    def model_config(self, source: ModelSource, published: PreTrainedModel) -> PreTrainedConfig:
        """The base's config, with the vocabulary that the adapter was trained with."""
        names = {f"{name}.weight" for name in vocabulary_layer_names(published)}
        tensors = self.tensors_renamed_for(published).items()
        saved = {strip_peft_name(name): len(it) for name, it in tensors if strip_peft_name(name) in names}
        before = source.config.get_text_config().vocab_size
        rows = max([*(saved.values() or [before]), *(token + 1 for token in self.trained_tokens)])
        # A run trains each row that it adds. Plain peft leaves them random, so they must have been saved.
        needed = len(names) if untied_embeddings(published) else 1
        if rows > before and not self.record and list(saved.values()).count(rows) < needed:
            raise InputError(
                f"The adapter grew the vocabulary to {rows:,} tokens, but didn't save"
                f" {min(names - saved.keys() or names)}.",
                "Save it with save_embedding_layers=True, or train it with both layers in modules_to_save.",
            )
        return config_with_vocab_size(source.config, rows)

    def tokenizer(self, source: ModelSource) -> PreTrainedTokenizerBase:
        """Load the tokenizer and the chat template that the adapter was trained with."""
        published, record = source.published_tokenizer, self.record
        if record is None:
            tokenizer = self._load_saved_tokenizer(source)
            tokenizer.chat_template = tokenizer.chat_template or published.chat_template
            return tokenizer
        named = dataclasses.replace(
            source.settings, train_tokens=record.settings["train_tokens"]
        ).named_tokens
        tokenizer = rebuild_legacy_tokenizer(self.folder, record.notes.data_rules, published, named)
        if tokenizer is None:
            tokenizer = self._load_saved_tokenizer(source)
            self._refuse_lost_tokens(tokenizer, named)
        tokenizer.chat_template = record.prompt_format["chat_template"]
        return tokenizer

    def _refuse_lost_tokens(self, tokenizer: PreTrainedTokenizerBase, named: Sequence[str]) -> None:
        lost = [repr(name) for name in named if find_token_id(tokenizer, name) is None]
        lost += [f"the token {token}" for token in self.trained_tokens if token >= len(tokenizer)]
        if lost:
            raise InputError(
                f"{self.folder} was trained with {lost[0]}, but its tokenizer files are missing or lack that.",
                "Copy tokenizer.json and tokenizer_config.json from the run's folder or one of its checkpoints.",
            )

    def _load_saved_tokenizer(self, source: ModelSource) -> PreTrainedTokenizerBase:
        """Load the folder's own tokenizer or, if it has none, copy the base's."""
        if not (self.folder / "tokenizer_config.json").is_file():
            return copy.deepcopy(source.published_tokenizer)
        trust = source.settings.trust_remote_code
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                self.folder, config=source.config, trust_remote_code=trust
            )
        except Exception as error:  # tokenizers raises a bare one for a damaged file.
            raise InputError(
                f"Can't load the tokenizer in {self.folder}: {error}", "Save it there again."
            ) from None
        check_tokenizer_not_empty(tokenizer, str(self.folder))
        if len(tokenizer) > len(source.published_tokenizer):
            config = self.model_config(source, build_empty_model(source.config, torch.float32, trust))
            if len(tokenizer) > (rows := config.get_text_config().vocab_size):
                raise InputError(
                    f"The tokenizer in {self.folder} has {len(tokenizer):,} tokens, and the embedding {rows:,}.",
                    "Save the adapter again with save_embedding_layers=True.",
                )
        return tokenizer

    def lora_config(self, model: PreTrainedModel, *, with_towers: bool = False) -> LoraConfig:
        """Return a copy of the config for `model`'s class, which peft may change and initialises with no weights."""
        config = dataclasses.replace(
            copy.deepcopy(self.config), init_lora_weights=True, eva_config=None, base_model_name_or_path=None
        )
        return config if with_towers else retarget_lora_config(config, model)

    def attach(self, skeleton: PreTrainedModel, *, with_towers: bool = False) -> PeftModel:
        """Wrap `skeleton` with peft, all of it still on the meta device."""
        try:
            with warnings.catch_warnings(action="ignore"):
                config = self.lora_config(skeleton, with_towers=with_towers)
                return wrap_with_peft(skeleton, config, low_cpu_mem_usage=True).eval()
        except (ValueError, TypeError, IndexError) as error:
            raise InputError(f"{self.folder} doesn't fit this model: {error}", _WRONG_BASE_FIX) from None

    def tensors_for(self, model: PeftModel, *, with_towers: bool = False) -> dict[str, Tensor]:
        """Return the tensors under the peft model's names, a tied one under each. Raise if any is left or lacking."""
        towers = get_towers(model.get_base_model())
        tensors = self.tensors_renamed_for(model.get_base_model())
        wanted = {
            name: tensor for name, tensor in tensors.items() if with_towers or not towers.contains(name)
        }
        try:
            named = convert_peft_state_dict(model, wanted)
        except KeyError as error:
            raise self._missing_tensor_error(error.args[0]) from None
        places = model.state_dict(keep_vars=True)
        strays = {name: named.pop(name) for name in list(named) if name not in places}
        if unused := [
            name for name, tensor in strays.items() if not _is_duplicate_tensor(name, tensor, named)
        ]:
            raise InputError(
                f"{len(unused)} of the adapter's tensors would be left unused, such as {unused[0]}.",
                f"{_WRONG_BASE_FIX} Check that adapter_config.json belongs to this {ADAPTER_FILE}.",
            )
        for name, tensor in named.items():
            if tensor.shape != places[name].shape:
                raise InputError(
                    f"{name} has the shape {list(tensor.shape)} in the adapter, and"
                    f" {list(places[name].shape)} here.",
                    _WRONG_BASE_FIX,
                )
        by_place = {id(places[name]): tensor for name, tensor in named.items()}
        named = {name: by_place[id(it)] for name, it in places.items() if id(it) in by_place} | named
        if lacking := [name for name in places if is_adapter_tensor(name) and name not in named]:
            raise self._missing_tensor_error(lacking[0])
        return named

    def migrated_to(self, model: PreTrainedModel) -> "SavedAdapter":
        """Return this adapter as if it had been trained on `model`'s class, and not on its text-only one."""
        if self.changes_towers(model):
            raise InputError(
                f"{self.folder} adapts a tower, so it was made on {type(model).__name__} already.",
                "Use it as it is.",
            )
        self.tensors_for(self.attach(copy.deepcopy(model)))  # It refuses an adapter of another model.
        towers = get_towers(model)
        tensors = {
            name: it for name, it in self.tensors_renamed_for(model).items() if not towers.contains(name)
        }
        return dataclasses.replace(self, config=retarget_lora_config(self.config, model), tensors=tensors)

    def _missing_tensor_error(self, name: str) -> InputError:
        return InputError(
            f"{self.folder} lacks {name}, which its adapter_config.json asks for on this model.",
            f"{_WRONG_BASE_FIX} Check that the adapter was saved whole, and not as one rank's shard.",
        )


def _is_duplicate_tensor(name: str, tensor: Tensor, used: dict[str, Tensor]) -> bool:
    """Whether `tensor` repeats a used one. With the embedding layers, peft saves their trained parts twice."""
    is_candidate = ".modules_to_save." in name or name.endswith(".trainable_tokens_delta")
    return is_candidate and any(tensor.equal(other) for other in used.values())


def open_adapter(folder: Path) -> SavedAdapter:
    """Open and verify the adapter in a run's folder, a checkpoint, or a folder that peft saved."""
    folder = folder.expanduser()
    config_path, path = folder / ADAPTER_CONFIG_FILE, folder / ADAPTER_FILE
    if not path.is_file() and (folder / "adapter_model.bin").is_file():
        raise InputError(
            f"{folder} has only adapter_model.bin. It is a pickle, which can run code, and isn't loaded.",
            "If you trust it, load it with peft and write it again with save_pretrained.",
        )
    if missing := next((file.name for file in (config_path, path) if not file.is_file()), None):
        raise InputError(
            f"{folder} has no {missing}.",
            "Give a finished LoRA run's output_dir, one of its checkpoints, or a folder that peft saved.",
        )
    try:
        config = _read_lora_config(folder, json.loads(config_path.read_bytes()))
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (ValueError, TypeError, AttributeError, SafetensorError) as error:
        raise InputError(f"The adapter in {folder} is damaged: {error}", "Copy it again.") from None
    if (expected := expected_adapter_digest(folder)) and expected != adapter_digest(folder):
        raise InputError(
            f"{path} is no longer what its run wrote.",
            "Use a whole checkpoint, or run the training command again, which restores it. If you changed it on"
            f" purpose, give a copy of the folder without {CHECKSUMS_FILE} and {MANIFEST_FILE}.",
        )
    if _SCORE_TENSOR in tensors:
        require_one_label(len(tensors[_SCORE_TENSOR]), folder)
    return SavedAdapter(folder, config, read_run_record(folder), tensors)


def _read_lora_config(folder: Path, stored: dict[str, object]) -> LoraConfig:
    option = next((name for name in _UNSUPPORTED_OPTIONS if stored.get(name)), None)
    if stored.get("peft_type") != "LORA" or option:
        raise InputError(
            f"{folder} uses {option or stored.get('peft_type')}, and only LoRA and DoRA are read.",
            "Load it with peft.",
        )
    if (start := str(stored.get("init_lora_weights")).lower()).startswith(_INITS_THAT_CHANGE_THE_BASE):
        raise InputError(
            f"{folder} was started with {start}, which changes the base's weights without saving them.",
            "Make it plain LoRA with peft's save_pretrained(path_initial_model_for_weight_conversion=...).",
        )
    return unbind_lora_config(LoraConfig.from_pretrained(str(folder)))
