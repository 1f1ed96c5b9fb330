"""From the settings to the blueprint of the model that will be trained, and a reader of its weights."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from peft.tuners import lora

from qlora_dist.checkpoint.saved_adapter import SavedAdapter
from qlora_dist.config.settings import Settings
from qlora_dist.data.cache.store import TokenStore
from qlora_dist.errors import InputError
from qlora_dist.model.adapters.lora import lora_config, with_trained_tokens
from qlora_dist.model.blueprint import Blueprint, draw_blueprint
from qlora_dist.model.skeleton import build_skeleton, causal_lm, embedding_names
from qlora_dist.model.source import ModelSource
from qlora_dist.model.weights.new_tokens import GrownReader, grown_config, untrained_tokens
from qlora_dist.model.weights.reader import WeightReader
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.step.probe import can_generate, takes_fast_step

logger = logging.getLogger(__name__)

_EXAMPLES_SEARCHED = 2000


@dataclasses.dataclass(frozen=True)
class ModelDesigner:
    settings: Settings
    source: ModelSource
    first_adapter: SavedAdapter | None
    strategy: str
    ranks: Ranks

    def draw(self, untrained: Sequence[int] = (), *, loadable: bool = True) -> Blueprint:
        """`untrained` tokens get trained rows, like those that the settings name."""
        make_lora_config = functools.partial(self._lora_config, untrained)
        bare = self._skeleton(grown_config(self.source.config, self.source.vocab_size))
        adapters, is_fsdp1 = make_lora_config(bare), self.strategy == "fsdp1"
        if is_fsdp1 and adapters and (adapters.target_parameters or adapters.trainable_token_indices):
            raise InputError(
                "fsdp1 can't train adapters on fused experts, nor single rows of the embedding.",
                "Use --strategy fsdp; or --lora_targets attention and --train_tokens none.",
            )
        if self.first_adapter:
            self.first_adapter.attach(self._skeleton(bare.config))
        fast, seed = takes_fast_step(self.source, make_lora_config, self.ranks), self.settings.optimizer.seed
        blueprint = draw_blueprint(
            self.source, bare, adapters, fast=fast, seed=seed, loadable=loadable, one_type=is_fsdp1
        )
        return self._starting_from(self.first_adapter, blueprint) if self.first_adapter else blueprint

    def can_answer(self, blueprint: Blueprint) -> bool:
        return can_generate(self.source, functools.partial(self._lora_config, ()), blueprint.fast, self.ranks)

    def _lora_config(self, untrained: Sequence[int], model: Any) -> Any:
        if self.settings.adapter.trains_every_weight:
            return None
        if self.first_adapter:
            return dataclasses.replace(self.first_adapter.lora_config(), inference_mode=False)
        tokens = sorted({*self.source.named_token_ids, *untrained})
        return with_trained_tokens(lora_config(model, self.settings.adapter), model, tokens)

    def _starting_from(self, adapter: SavedAdapter, blueprint: Blueprint) -> Blueprint:
        core, tensors = (
            causal_lm(blueprint.model),
            dict(blueprint.model.named_parameters(remove_duplicate=False)),
        )
        values = adapter.tensors_for(blueprint.model)
        tables = (core.get_input_embeddings(), core.get_output_embeddings())
        changes_frozen = any(name not in tensors or not tensors[name].requires_grad for name in values)
        if changes_frozen or any(isinstance(table, lora.LoraLayer) for table in tables):
            raise InputError(
                f"{adapter.folder} has LoRA on the embedding or the head, or a frozen copy of them.",
                "Merge it with `qlora-dist merge`, and give the result as --base_model.",
            )
        return dataclasses.replace(
            blueprint, first_values={tensors[name]: value for name, value in values.items()}
        )

    def open_weights(self, blueprint: Blueprint) -> WeightReader:
        """Downloads once for each node."""
        with self.ranks.node_leader_first():
            files = self.source.weight_files()
        if self.source.vocab_size == self.source.config.get_text_config().vocab_size:
            reader = WeightReader(files, blueprint.bare)
        else:
            published = self._skeleton(self.source.config)
            reader = GrownReader(WeightReader(files, published), published, self.source.vocab_size)
        if self.first_adapter:
            self.first_adapter.refuse_wrong_base(self.source, reader)
        return reader

    def find_untrained_tokens(
        self, blueprint: Blueprint, reader: WeightReader, examples: TokenStore
    ) -> list[int]:
        """Those that the data uses and that nothing trains yet."""
        model, adapter, tokenizer = self.settings.model, self.settings.adapter, self.source.tokenizer
        if model.train_tokens != "auto" or adapter.trains_every_weight or self.first_adapter:
            return []
        if all(name.endswith(tuple(adapter.saved_module_names)) for name in embedding_names(blueprint.bare)):
            return []
        if not any(f"{name}.weight" in reader for name in embedding_names(blueprint.bare)):
            return []  # Loading says what is missing.
        sample = range(0, len(examples), max(1, len(examples) // _EXAMPLES_SEARCHED))
        used = set(np.unique(np.concatenate([examples[index].input_ids for index in sample])).tolist())
        tokens = self.ranks.broadcast(untrained_tokens(reader, blueprint.bare, tokenizer, used))
        if tokens:
            names = ", ".join(tokenizer.convert_ids_to_tokens(tokens))
            logger.info(
                f"The base never learned {names}, so their embeddings are trained too (--train_tokens)."
            )
        return tokens

    def _skeleton(self, config: Any) -> Any:
        model = self.settings.model
        return build_skeleton(config, getattr(torch, model.dtype), model.trust_remote_code)
