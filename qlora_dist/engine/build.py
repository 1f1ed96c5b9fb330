"""Loads, quantises and shards a meta-device model, for training and for inference alike."""

import functools
import gc
import logging
from collections.abc import Callable, Mapping

import torch
from peft import PeftModel
from peft.tuners import lora
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from qlora_dist.distributed.strategy import ShardUnitRole, Strategy, VocabShardedWeight
from qlora_dist.engine.checks.checksums import WeightChecksums
from qlora_dist.engine.forward import LogProbModel
from qlora_dist.kernels.registry import Kernel
from qlora_dist.memory.options import GradientCheckpointing
from qlora_dist.models.attention import disable_mamba_fused_path
from qlora_dist.models.block_wrappers import (
    ActivationOffloader,
    CompiledBlocks,
    checkpoint_blocks,
    tile_mlps_and_norms,
)
from qlora_dist.models.experts import patch_expert_forward
from qlora_dist.models.load import BaseWeightCache, WeightLoader, WeightReader
from qlora_dist.models.meta_model import MetaModel
from qlora_dist.models.patching import (
    FusedLayerConfig,
    apply_kernels,
    fuse_frozen_layers,
    shard_vocabulary,
    trainable_token_rows,
)
from qlora_dist.models.quant_formats import dense_weight, make_quant_scales_shardable
from qlora_dist.models.quantize import apply_quantized_training
from qlora_dist.models.skeleton import (
    ADAPTER_NAME,
    allow_text_only_training,
    config_has_dropout,
    find_decoder_blocks,
    get_towers,
    strip_peft_name,
    untied_embeddings,
    unwrap_peft,
)
from qlora_dist.runtime.host_memory import return_freed_memory
from qlora_dist.runtime.logs import shows_progress_bars
from qlora_dist.vision.encoder import ImageSource, VisionEncoder, VisionInputs

logger = logging.getLogger(__name__)


class AdapterInitializer:
    """Sets the trainable tensors whose first values come from the base or from a saved adapter."""

    def __init__(
        self, model: PeftModel | PreTrainedModel, reader: WeightReader, given: Mapping[Tensor, Tensor]
    ) -> None:
        self._reader, self._given = reader, dict(given)
        self._embedding = unwrap_peft(model).get_input_embeddings()
        self._pending = {module: f"{strip_peft_name(name)}.weight" for name, module in model.named_modules()}
        self._embedding_name = self._pending[self._embedding]

    @torch.no_grad()
    def apply(self, unit: nn.Module) -> None:
        """Initialises a unit that is loaded and not yet sharded."""
        for module in unit.modules():
            name = self._pending.pop(module, None)
            if name and isinstance(module, lora.Linear) and module.use_dora[ADAPTER_NAME]:
                module.lora_magnitude_vector[ADAPTER_NAME].weight.data = self._dora_magnitudes(
                    module.base_layer, name
                )
            elif name and isinstance(module, TrainableTokensWrapper):
                rows, ids = trainable_token_rows(module)
                assert rows is not None and ids is not None
                stored = self._reader.read_tensor(name if name in self._reader else self._embedding_name)
                rows.data = stored[ids.cpu()].float()
        for tensor in unit.parameters():
            if tensor in self._given:
                given = self._given.pop(tensor).to(torch.float32, copy=True)
                # The rows of tokens that are new in this run come last, and start from the base.
                is_whole = given.shape == tensor.shape
                tensor.data = given if is_whole else torch.cat([given, tensor.data[len(given) :]])

    def _dora_magnitudes(self, layer: nn.Linear | Conv1D, name: str) -> Tensor:
        """DoRA's magnitudes, with which it changes nothing."""
        if hasattr(layer, "quant_state"):
            return dense_weight(layer, torch.float32).float().norm(dim=1).cpu()
        # Of an unquantised layer, this rank has read only its own part.
        return (
            self._reader.read_tensor(name)
            .to(layer.weight.dtype)
            .float()
            .norm(dim=0 if isinstance(layer, Conv1D) else 1)
        )


class ModelBuilder:
    """Patches the fused kernels into a meta-device model, then loads and shards it one unit at a time."""

    def __init__(
        self,
        meta_model: MetaModel,
        reader: WeightReader,
        strategy: Strategy,
        base_cache: BaseWeightCache | None = None,
        checksums: WeightChecksums | None = None,
    ) -> None:
        self._meta_model = meta_model
        self._strategy = strategy
        self._checksums = checksums
        self._causal_lm = unwrap_peft(meta_model.model)
        ranks = strategy.ranks
        self.model = LogProbModel(meta_model, ranks.device.torch, strategy.sp_group)
        self.loader = WeightLoader(
            meta_model.model,
            reader,
            meta_model.storage,
            ranks.device.torch,
            strategy,
            checksums or ranks,
            base_cache,
        )
        self._initializer = AdapterInitializer(meta_model.model, reader, meta_model.first_values)
        self._layer_config = FusedLayerConfig(
            meta_model.storage.compute, meta_model.kernels, self.model.stacks, self.model.base_matmul
        )
        apply_kernels(self._causal_lm, self._layer_config)
        if self._causal_lm is not meta_model.model or meta_model.quantized_training != "none":
            disable_mamba_fused_path(self._causal_lm)
        allow_text_only_training(self._causal_lm)
        patch_expert_forward(
            meta_model.model, meta_model.storage.quantized, few_at_a_time=Kernel.EXPERTS in meta_model.kernels
        )
        roles: list[ShardUnitRole] = ["embedding", "head"]
        adapted = meta_model.tower.paths if meta_model.tower and meta_model.tower.is_adapted else []
        self.units: list[tuple[nn.Module, ShardUnitRole]] = [
            *((self._causal_lm.get_submodule(path), "tower adapters") for path in adapted),
            *zip(untied_embeddings(self._causal_lm), roles, strict=False),
            *((block, "block") for block in find_decoder_blocks(self._causal_lm)),
            (self.model, "root"),
        ]
        if strategy.layout.shards_vocabulary:
            shard_vocabulary(self._causal_lm, self._read_table, ranks.device.torch)

    def _read_table(self, weight: Tensor) -> VocabShardedWeight:
        read = functools.partial(self.loader.read_rows, weight)
        strategy = self._strategy
        return VocabShardedWeight(read, weight.shape, strategy.ranks, strategy.shard_group, strategy.waits)

    def load(self, unit: nn.Module, role: ShardUnitRole, *, uses_int8: bool = False) -> None:
        """Reads, quantises and shards one of `units`. They must come in order."""
        meta_model = self._meta_model
        strategy = self._strategy
        dtype = meta_model.storage.compute
        self.loader.load_unit(unit)
        self._initializer.apply(unit)
        # bitsandbytes' layer replaces its weight with a copy, which FSDP1 would take for a change. It also keeps
        # a view of that for its backward pass, so ZeRO-3 could free no gathered block.
        traits = strategy.layout.traits
        every_one = bool(meta_model.kernels) or traits.hides_adapters or traits.frees_by_reference
        fuse_frozen_layers(unit, self._layer_config, every_one=every_one or uses_int8)
        if traits.shards_weights and Kernel.LORA in meta_model.kernels and role == "block":
            make_quant_scales_shardable(unit)
        if meta_model.quantized_training != "none" and role == "block":
            layers = {self._causal_lm.get_submodule(name) for name in meta_model.block_linear_names}
            apply_quantized_training(
                unit, layers, meta_model.quantized_training, dtype, strategy.ranks.device.torch
            )
        has_adapters = self._causal_lm is not meta_model.model
        adapters = {it for it in unit.parameters() if it.requires_grad and has_adapters}
        if self._checksums:
            self._checksums.record(unit, adapters)
        strategy.shard(unit, adapters, role)
        unit.register_forward_pre_hook(strategy.ranks.watchdog.tick)


def build_model(
    meta_model: MetaModel,
    reader: WeightReader,
    strategy: Strategy,
    *,
    checkpointing: GradientCheckpointing = GradientCheckpointing(),  # noqa: B008
    between_units: Callable[[], object] = lambda: None,
    base_cache: BaseWeightCache | None = None,
    images: ImageSource | None = None,
    checksums: WeightChecksums | None = None,
    uses_int8: bool = False,
) -> LogProbModel:
    """Loads and shards the model. Its strategy has yet to be started."""
    builder = ModelBuilder(meta_model, reader, strategy, base_cache, checksums)
    blocks = find_decoder_blocks(unwrap_peft(meta_model.model))
    if checkpointing.tile_tokens:
        tile_mlps_and_norms(blocks, checkpointing.tile_tokens)
    if meta_model.compile:
        builder.model.compiled = CompiledBlocks(
            blocks,
            meta_model.storage.compute,
            has_dropout=config_has_dropout(meta_model.bare.config),
            comparing=builder.model.base_matmul.exact,
        )
    host = ActivationOffloader(strategy.ranks.device.torch) if checkpointing.from_host else None
    checkpoint_blocks(blocks[: checkpointing.blocks], host)
    layout = strategy.layout
    if layout.traits.shards_weights and not (layout.keep_gathered and meta_model.lora_config):
        strategy.waits.time_between_blocks(blocks)

    gc.collect()  # The small models of the start-up checks.
    for unit, role in tqdm(
        builder.units, desc="Loading", unit="unit", leave=False, disable=not shows_progress_bars()
    ):
        between_units()
        # For each unit: building the meta-device model left holes in the heap, where freed tensors would stay resident.
        return_freed_memory()
        builder.load(unit, role, uses_int8=uses_int8)
    if plan := meta_model.tower:
        assert images
        between_units()
        tower = VisionEncoder(plan, images, reader.files, meta_model.storage.compute, strategy.ranks)
        packs = Kernel.PACKING in meta_model.kernels
        builder.model.vision = VisionInputs(
            unwrap_peft(meta_model.model), tower, strategy.sp_group, packs=packs
        )
        state = "with adapters" if plan.is_adapted else "frozen"
        logger.info(f"Each rank holds the vision tower's {plan.elements:,} weights, {state}.")
    elif left_out := get_towers(meta_model.bare).elements_left_out:
        logger.info(f"Text needs only the decoder, so the towers' {left_out:,} weights are not loaded.")
    if quantized := builder.loader.quantized_elements:
        elements = builder.loader.elements
        kind = meta_model.storage.quantization
        logger.info(f"{quantized / elements:.1%} of the {elements:,} base weights are quantised to {kind}.")
    return builder.model
