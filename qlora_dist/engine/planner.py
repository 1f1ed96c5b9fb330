"""Builds the meta-device model that an engine will load: its adapter, its vision encoder and its kernels."""

import copy
import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from peft import LoraConfig
from peft.tuners import lora
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from qlora_dist.checkpoint.adapter import SavedAdapter
from qlora_dist.checkpoint.migrate import adapts_misnamed_layers
from qlora_dist.config.model import PREQUANTIZED_FORMATS, STRATEGY_TRAITS, AdapterSettings, StrategyTraits
from qlora_dist.config.settings import Settings
from qlora_dist.data.cache import Example, TokenizedDataset
from qlora_dist.data.images import ImageInfo
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.base_matmul import require_int8_layers
from qlora_dist.engine.checks.kernels import choose_kernels, find_kv_cache_fault
from qlora_dist.engine.checks.small_model import TinyModelCopy, min_representative_blocks
from qlora_dist.engine.resolve import InferenceModel
from qlora_dist.errors import InputError
from qlora_dist.generation.scheduler import DecodingMethod, DecodingPlan
from qlora_dist.kernels.registry import Kernel, Kernels, unavailable_triton_kernels
from qlora_dist.memory.step_plan import StepPlan, plan_generation, plan_replica, plan_rollouts
from qlora_dist.models.load import WeightReader
from qlora_dist.models.lora import add_adapters, add_trainable_tokens, find_unloadable_adapters, lora_config
from qlora_dist.models.meta_model import (
    MetaModel,
    VisionEncoderPlan,
    build_meta_model,
    with_vision_lora_targets,
)
from qlora_dist.models.quantize import import_bitsandbytes_quietly
from qlora_dist.models.save import build_generation_config, config_with_vocab_size, detect_untrained_tokens
from qlora_dist.models.score_head import initial_score_weight
from qlora_dist.models.skeleton import (
    SCORE_HEAD,
    build_empty_model,
    find_batching_obstacle,
    get_towers,
    has_score_head,
    strip_peft_name,
    unwrap_peft,
    vocabulary_layer_names,
)
from qlora_dist.models.source import ModelSource, open_model
from qlora_dist.models.weight_files import WeightFiles
from qlora_dist.vision.encoder import with_image_sizes

logger = logging.getLogger(__name__)

_EXAMPLES_SEARCHED = 2000


@dataclass(frozen=True)
class ModelPlanner:
    """Builds the meta-device model of a base with its adapter, and chooses its kernels."""

    source: ModelSource
    ranks: Ranks
    saved: SavedAdapter | None = None
    """The adapter that training starts from, or that inference uses."""
    trained: AdapterSettings | None = None
    """What will be trained. None for inference."""
    strategy: StrategyTraits = STRATEGY_TRAITS["single"]
    seed: int = 0
    skips_unloadable: bool = True
    """Whether layers get no adapter if plain peft couldn't load one there."""

    @classmethod
    def for_training(
        cls, settings: Settings, source: ModelSource, init_adapter: SavedAdapter | None, ranks: Ranks
    ) -> "ModelPlanner":
        traits = STRATEGY_TRAITS[settings.parallel.resolve_strategy(ranks.world_size)]
        skips_unloadable = not adapts_misnamed_layers(settings.data.rules)
        return cls(
            source, ranks, init_adapter, settings.adapter, traits, settings.optimizer.seed, skips_unloadable
        )

    @classmethod
    def for_inference(
        cls, model: InferenceModel, ranks: Ranks, quantization: str | None, dtype: str, fast_path: bool = True
    ) -> "ModelPlanner":
        """With no `quantization`, it is that in which the weights are the model that was trained."""
        settings = model.model_settings(quantization or model.quantization, dtype, fast_path, ranks)
        return cls(open_model(settings), ranks, model.adapter)

    def build(
        self,
        untrained: Sequence[int] = (),
        *,
        loadable: bool = True,
        image_store: Mapping[int, ImageInfo] | None = None,
        kernels: Kernels | None = None,
    ) -> MetaModel:
        """Builds the meta-device model, checks that its parts fit and, unless they are given, chooses the kernels.

        `untrained` tokens get trained rows too. `image_store` has the images to show, once the data has been read.
        """
        import_bitsandbytes_quietly()
        source = self.source
        config = as_saved = (
            self.saved.model_config(source, self._published_model) if self.saved else source.config
        )
        if source.settings.named_tokens or source.template_tokens:
            config = config_with_vocab_size(
                config, max(config.get_text_config().vocab_size, source.vocab_size)
            )
        bare = self._empty_model(config)
        adapters = self._lora_config(untrained, bare) if self.saved or self.trained else None
        tower = self._plan_vision_encoder(bare, image_store) if image_store else None
        adapted_tower = tower if tower and tower.is_adapted else None
        if adapted_tower and adapters:
            adapters = self._with_vision_targets(adapters, adapted_tower)
        hides_adapters = self.strategy.hides_adapters
        if hides_adapters and adapters and (adapters.target_parameters or adapters.trainable_token_indices):
            raise InputError(
                "fsdp1 can't train adapters on fused experts, nor single rows of the embedding.",
                "Use --strategy fsdp; or --lora_targets attention and --train_tokens none, which trains less.",
            )
        values = self._saved_values(as_saved, with_towers=bool(adapted_tower))
        # A model that is only planned for has no device to try yet.
        small = self._tiny_copy(untrained, source.settings.quantization if loadable else "none")
        dtype = getattr(torch, source.settings.dtype) if loadable else torch.float32
        if kernels is None:
            kernels = choose_kernels(small, self.ranks, dtype, bare, hides_adapters=hides_adapters)
        meta_model = build_meta_model(
            source,
            bare,
            adapters,
            kernels=kernels,
            seed=self.seed,
            loadable=loadable,
            one_type=hides_adapters,
            adapted_tower=adapted_tower,
        )
        meta_model = dataclasses.replace(meta_model, tower=tower)
        if self.trained and source.settings.base_matmul == "int8":
            require_int8_layers(meta_model)
        if not (self.saved or self.trained):
            meta_model.model.requires_grad_(False)
        return self._with_saved_values(meta_model, values)

    def with_images(
        self, meta_model: MetaModel, image_store: Mapping[int, ImageInfo], *, loadable: bool = True
    ) -> MetaModel:
        """Builds the model again with its vision encoder, if there are images."""
        if image_store:
            return self.build(loadable=loadable, image_store=image_store, kernels=meta_model.kernels)
        if self.trained and self.trained.train_vision:
            raise InputError(
                "--train_vision adapts the vision tower, and the data shows it no image.",
                "Remove the flag, or check with `qlora-dist inspect` that the images are read.",
            )
        return meta_model

    def _plan_vision_encoder(
        self, bare: PreTrainedModel, image_store: Mapping[int, ImageInfo]
    ) -> VisionEncoderPlan:
        is_asked = bool(self.trained and self.trained.train_vision)
        tower = VisionEncoderPlan.for_source(self.source, getattr(torch, self.source.settings.dtype))
        is_adapted = is_asked if self.trained else bool(self.saved and self.saved.changes_towers(bare))
        if (
            is_asked
            and self.saved
            and not any(map(get_towers(bare).contains, self.saved.tensors_renamed_for(bare)))
        ):
            raise InputError(
                f"{self.saved.folder} has no adapters in the tower, and a run takes its layers from --init_adapter.",
                "Remove --train_vision; or merge that adapter, and give the result as --base_model.",
            )
        return with_image_sizes(dataclasses.replace(tower, is_adapted=is_adapted), image_store)

    def _with_vision_targets(self, adapters: LoraConfig, tower: VisionEncoderPlan) -> LoraConfig:
        if not self.saved:
            return with_vision_lora_targets(adapters, tower)
        own = self.saved.lora_config(tower.bare, with_towers=True)
        targets = ("target_modules", "target_parameters", "exclude_modules", "modules_to_save")
        return dataclasses.replace(adapters, **{name: getattr(own, name) for name in targets})

    def _saved_values(self, config: PreTrainedConfig, *, with_towers: bool) -> dict[str, torch.Tensor]:
        if not self.saved:
            return {}
        model = self.saved.attach(self._empty_model(config, with_towers=with_towers), with_towers=with_towers)
        return self.saved.tensors_for(model, with_towers=with_towers)

    def choose_decoding(
        self, meta_model: MetaModel, step: StepPlan, stop_token_ids: Sequence[int], longest: int
    ) -> DecodingPlan:
        """Chooses the fastest way of decoding that is right for this model, up to `longest` tokens. Rank 0 decides."""
        method = self.ranks.broadcast(
            self._choose_decoding_method(meta_model, longest) if self.ranks.rank == 0 else "padded"
        )
        if self.trained and step.memory_plan.sampling:
            replica, limit = plan_rollouts(step, is_paged=method == "paged")
            if find_batching_obstacle(meta_model.bare.config, longest):  # An evaluation's may be longer.
                limit = dataclasses.replace(limit, rows=1)
        else:
            replica = plan_replica(step, meta_model) if method == "paged" else None
            limit = plan_generation(step, meta_model, longest, replica)
        stops = frozenset(build_generation_config(self.source, stop_token_ids).eos_token_id or ())
        plan = DecodingPlan(method, limit, stops, self.source.context_length, replica)
        device = self.ranks.device
        if replica and device.type == "cuda":
            has_triton = (
                device.has_varlen_attention and Kernel.FLEX_ATTENTION not in unavailable_triton_kernels()
            )
            plan = dataclasses.replace(
                plan,
                # On ROCm, RCCL's watchdog thread can abort the process during a capture.
                cuda_graphs=not (torch.version.hip and self.ranks.world_size > 1),
                triton_attention=all(self.ranks.gather(has_triton)),
            )
        return plan.with_method(method)

    def _choose_decoding_method(self, meta_model: MetaModel, longest: int) -> DecodingMethod:
        kernels = meta_model.kernels
        small = (
            self._tiny_copy((), "none")
            if meta_model.lora_config
            else TinyModelCopy(self.source, lambda _: None, "none")
        )
        is_batched = not find_batching_obstacle(meta_model.bare.config, longest)
        if is_batched and not meta_model.tower and kernels >= {Kernel.PREFIX_TREE, Kernel.HEAD}:
            if not (obstacle := find_kv_cache_fault(small, kernels, is_paged=True)):
                return "paged"
            logger.info(f"Prompts are padded and share no prefix. With the paged KV cache, {obstacle}.")
        if not (obstacle := find_kv_cache_fault(small, kernels)):
            return "padded"
        logger.warning(
            f"Generating for one prompt at a time with no KV cache, which is slow. With one, {obstacle}."
        )
        return "uncached"

    def open_weights(self, meta_model: MetaModel) -> WeightReader:
        """Downloads the weight files once for each node, and checks that a saved adapter belongs to these weights."""
        with self.ranks.local_main_first():
            files = WeightFiles(self.source.weight_files(), self.source.config)
        is_grown = meta_model.vocab_size != self.source.config.get_text_config().vocab_size
        published = self._published_model if is_grown else meta_model.bare
        rows = meta_model.vocab_size if is_grown else None
        endings = self.source.new_stop_token_ids
        twins = dict.fromkeys(endings, self.source.tokenizer.eos_token_id) if endings else None
        in_memory, head = dict(meta_model.frozen_values), f"{SCORE_HEAD}.weight"
        if has_score_head(published) and head not in files.shapes and (self.trained or self.saved):
            in_memory[head] = initial_score_weight(published.config, self.seed)
        reader = WeightReader(files, published, rows, in_memory, twins)
        if self.saved and self.ranks.local_rank == 0:
            self.saved.refuse_wrong_base(self.source, files)
        self.ranks.barrier()
        return reader

    def find_untrained_tokens(
        self, meta_model: MetaModel, reader: WeightReader, examples: Sequence[Example] | TokenizedDataset
    ) -> list[int]:
        """The tokens that `examples` use, that the base never learned, and that nothing trains yet."""
        trained = self.trained
        if self.source.settings.train_tokens != "auto" or not trained or trained.is_full_finetune:
            return []
        if all(
            name.endswith(tuple(trained.saved_module_names))
            for name in vocabulary_layer_names(meta_model.bare)
        ):
            return []
        if not any(f"{name}.weight" in reader for name in vocabulary_layer_names(meta_model.bare)):
            return []  # Loading says what is missing.
        sample = range(0, len(examples), max(1, len(examples) // _EXAMPLES_SEARCHED))
        used = set(np.unique(np.concatenate([examples[index].input_ids for index in sample])).tolist())
        used = {token for token in used if token >= 0}
        used -= {*(self.saved.trained_tokens if self.saved else ()), *self.source.named_token_ids}
        tokenizer = self.source.tokenizer
        tokens = self.ranks.broadcast(detect_untrained_tokens(reader, meta_model.bare, tokenizer, used))
        if tokens:
            names = ", ".join(tokenizer.convert_ids_to_tokens(tokens))
            logger.info(
                f"The base never learned {names}, so their embeddings are trained too (--train_tokens)."
            )
        return tokens

    def _tiny_copy(self, untrained: Sequence[int], quantization: str) -> TinyModelCopy:
        make_config = functools.partial(self._lora_config, untrained)
        # Its random weights have no codes of their own, and int8 takes the same way through the layers.
        quantization = "int8" if quantization in PREQUANTIZED_FORMATS else quantization
        return TinyModelCopy(
            self.source, make_config, quantization, min_representative_blocks(self._published_model)
        )

    def _lora_config(self, untrained: Sequence[int], model: PreTrainedModel) -> LoraConfig | None:
        tokens = sorted({*self.source.named_token_ids, *untrained})
        if self.saved:
            # For inference too, since a saved module stays unquantised only if it is trainable.
            config = dataclasses.replace(self.saved.lora_config(model), inference_mode=False)
            return add_trainable_tokens(config, model, tokens)
        if not self.trained:
            # The start-up check compares gradients, so it gives even a bare model an adapter.
            return lora_config(model, AdapterSettings())
        if self.trained.is_full_finetune:
            return None
        return add_trainable_tokens(lora_config(model, self.trained, self._unloadable_layers), model, tokens)

    @functools.cached_property
    def _unloadable_layers(self) -> set[str]:
        assert self.trained
        if not (
            self.skips_unloadable and get_model_conversion_mapping(self._published_model, add_legacy=False)
        ):
            return set()
        config = lora_config(self._published_model, self.trained)
        if layers := find_unloadable_adapters(
            add_adapters(copy.deepcopy(self._published_model), config, 0, real=False)
        ):
            logger.warning(
                f"{len(layers)} of the targeted layers get no adapter, such as {min(layers)}:"
                " this release of peft would misname it, and load nothing there."
            )
        return layers

    def _with_saved_values(self, meta_model: MetaModel, values: dict[str, torch.Tensor]) -> MetaModel:
        """Gives the meta-device model a saved adapter's tensors, which come by their names in the peft model."""
        own = dict(meta_model.model.named_parameters(remove_duplicate=False))
        trainable = {name for name in values if name in own and own[name].requires_grad}
        model = unwrap_peft(meta_model.model)
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        is_beyond_training = trainable != set(values) or any(isinstance(end, lora.LoraLayer) for end in ends)
        is_tower_frozen = self.trained and not self.trained.train_vision
        if self.saved and is_tower_frozen and self.saved.changes_towers(meta_model.bare):
            raise InputError(
                f"{self.saved.folder} also adapts a tower, which this run leaves as the base has it.",
                "Merge it with `qlora-dist merge`, and give the result as --base_model; or, on images, add"
                " --train_vision true.",
            )
        if self.saved and self.trained and is_beyond_training:
            raise InputError(
                f"{self.saved.folder} has LoRA on the embedding or the head, or a frozen copy of them.",
                "Merge it with `qlora-dist merge`, and give the result as --base_model.",
            )
        return dataclasses.replace(
            meta_model,
            first_values={own[name]: values[name] for name in trainable},
            frozen_values={strip_peft_name(name): values[name] for name in (values.keys() & own) - trainable},
        )

    @functools.cached_property
    def _published_model(self) -> PreTrainedModel:
        """The base on the meta device, before any vocabulary has grown."""
        return self._empty_model(self.source.config)

    def _empty_model(self, config: PreTrainedConfig, *, with_towers: bool = False) -> PreTrainedModel:
        settings = self.source.settings
        return build_empty_model(
            config, getattr(torch, settings.dtype), settings.trust_remote_code, with_towers=with_towers
        )
