"""Plans an engine before any weight is read: its memory, its optimizer and its decoding."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

import torch

from qlora_dist.config.objective import DEFAULT_OBJECTIVE
from qlora_dist.config.settings import Settings
from qlora_dist.data.cache import Example, TokenizedDataset
from qlora_dist.data.images import ImageInfo
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.distributed.speeds import (
    MeasuredSpeeds,
    groups_of_whole_nodes,
    measure_all_gather,
    measure_all_to_all,
    measure_matmul_flops,
)
from qlora_dist.engine.base_matmul import resolve_base_matmul
from qlora_dist.engine.checks.checksums import ModelCheckError
from qlora_dist.engine.forward import RouterAuxLoss
from qlora_dist.engine.optimizer import OptimizerPlan, plan_optimizer
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.errors import InputError
from qlora_dist.generation.scheduler import DecodingPlan
from qlora_dist.kernels.layers import matmul
from qlora_dist.kernels.registry import DEVICE_SPECIFIC_KERNELS
from qlora_dist.memory.network import gathered_group_sizes
from qlora_dist.memory.options import describe_memory_plan
from qlora_dist.memory.planner import DataLengths
from qlora_dist.memory.step_plan import StepPlan, explain_out_of_memory, make_memory_planner, plan_step
from qlora_dist.models.load import WeightReader, model_fingerprint
from qlora_dist.models.lora import (
    layers_to_leave_unquantized,
)
from qlora_dist.models.meta_model import (
    MetaModel,
)
from qlora_dist.models.quantize import check_bnb_optimizer_size, stored_bnb_quant_type
from qlora_dist.models.skeleton import (
    config_has_dropout,
    embedding_and_head_names,
)
from qlora_dist.models.source import ModelSource
from qlora_dist.runtime.host_memory import format_bytes
from qlora_dist.vision.encoder import ImageSource

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class EnginePlan:
    """All that an engine is loaded from. It changes if the start-up check fails, or if memory runs out."""

    settings: Settings
    planner: ModelPlanner
    meta_model: MetaModel
    reader: WeightReader
    lengths: DataLengths
    step: StepPlan
    speeds: MeasuredSpeeds | None = None
    optimizer: OptimizerPlan | None = None
    """None for inference."""
    untrained_tokens: Sequence[int] = ()
    router_loss: RouterAuxLoss | None = None
    planned_images: Mapping[int, ImageInfo] | None = None
    """Those whose sizes the vision encoder of an engine that trains is planned for."""
    images: ImageSource | None = None
    decoding: DecodingPlan | None = None
    """None if nothing is generated."""
    _longest_decoded: int = 0

    @property
    def source(self) -> ModelSource:
        return self.planner.source

    @property
    def has_dropout(self) -> bool:
        return self.settings.adapter.lora_dropout > 0 or config_has_dropout(self.source.config)

    @functools.cached_property
    def base_fingerprint(self) -> str:
        """The fingerprint of the base's weights and config. All ranks ask for it together, the first time."""
        ranks = self.planner.ranks
        own = model_fingerprint(self.source, self.reader.files) if ranks.local_rank == 0 else None
        return cast(str, require_same_on_all_ranks(ranks, "base model", own))

    def plan_decoding(self, stop_token_ids: Collection[int], longest: int) -> None:
        """Prepares for generating, where a prompt with its completion has up to `longest` tokens."""
        self._longest_decoded = longest
        self.decoding = self.planner.choose_decoding(
            self.meta_model, self.step, list(stop_token_ids), longest
        )

    def drop_kernels(self, failure: ModelCheckError) -> None:
        """Falls back: first without the device's own kernels, then without any. After that it raises `failure`."""
        before = self.meta_model.kernels
        if not (failure.fault.is_arithmetic and before):
            raise failure
        kernels = before - DEVICE_SPECIFIC_KERNELS if before & DEVICE_SPECIFIC_KERNELS else frozenset()
        meta_model = self.planner.build(
            self.untrained_tokens, image_store=self.planned_images, kernels=kernels
        )
        way = f"without {', '.join(sorted(before - kernels))}" if kernels else "without fused kernels"
        try:
            step = plan_step(self.settings, meta_model, self.lengths, self.planner.ranks, self.speeds)
        except InputError as refusal:
            logger.warning(f"Training {way} might pass the check, but isn't possible: {refusal}")
            raise failure from None
        if self.step.memory_plan.fits and not step.memory_plan.fits:
            logger.warning(
                f"Training {way} might pass the check, but wouldn't fit in memory."
                "\nFix: Give it more ranks or a lower --max_length."
            )
            raise failure
        logger.warning(
            f"The model fails its check {failure.summary}. Loading it again to train {way}, which is slower."
        )
        self.meta_model, self.step = meta_model, step
        self.router_loss = RouterAuxLoss.of(meta_model, self.settings.optimizer.router_aux_loss_coef)
        if self.decoding:
            self.plan_decoding(self.decoding.stops, self._longest_decoded)


def plan_inference(
    settings: Settings,
    planner: ModelPlanner,
    meta_model: MetaModel,
    lengths: DataLengths,
    images: ImageSource | None = None,
) -> EnginePlan:
    """Plans an engine that takes no gradients. It goes by training's estimate, which leaves memory to spare."""
    if settings.parallel.strategy == "fsdp1":
        logger.info("Running under fsdp, which gives the result of fsdp1 in less memory.")
        settings = settings.replace(strategy="fsdp")
    settings = settings.replace(base_matmul="exact")
    meta_model = planner.with_images(meta_model, images.image_store if images else {})
    step = plan_step(settings, meta_model, lengths, planner.ranks)
    step = dataclasses.replace(step, layout=dataclasses.replace(step.layout, working_dtype=None))
    return EnginePlan(
        settings, planner, meta_model, planner.open_weights(meta_model), lengths, step, images=images
    )


def plan_training(
    settings: Settings,
    planner: ModelPlanner,
    meta_model: MetaModel,
    lengths: DataLengths,
    examples: Sequence[Example] | TokenizedDataset | None,
    image_store: Mapping[int, ImageInfo],
    earlier_step: tuple[str, int] | None = None,
) -> EnginePlan:
    """Plans an engine that trains. Whatever can be refused is refused before the weights are downloaded.

    Tokens of `examples` that the base never learned get trained rows. `earlier_step` is as for `plan_step`.
    """
    ranks = planner.ranks
    meta_model = planner.with_images(meta_model, image_store)
    _check_modules_to_save(meta_model, planner.source)
    if settings.optimizer.is_from_bitsandbytes and not ranks.device.is_cpu:
        check_bnb_optimizer_size(
            meta_model.model, settings.optimizer.optim, planner.strategy.zero_stage, ranks.world_size
        )
    settings = resolve_base_matmul(settings, meta_model, lengths, ranks)
    speeds = measure_speeds(settings, meta_model, lengths, ranks)
    step = plan_step(settings, meta_model, lengths, ranks, speeds, earlier_step)
    _log_memory_plan(step, settings, meta_model, ranks)
    optimizer = plan_optimizer(settings, ranks.device)
    reader = planner.open_weights(meta_model)
    if untrained := planner.find_untrained_tokens(meta_model, reader, examples) if examples else []:
        meta_model = planner.build(untrained, image_store=image_store)
    router_loss = RouterAuxLoss.of(meta_model, settings.optimizer.router_aux_loss_coef)
    return EnginePlan(
        settings,
        planner,
        meta_model,
        reader,
        lengths,
        step,
        speeds,
        optimizer,
        untrained,
        router_loss,
        image_store,
    )


def measure_speeds(
    settings: Settings, meta_model: MetaModel, lengths: DataLengths, ranks: Ranks
) -> MeasuredSpeeds:
    """Measures the devices' matmul rate, and each link that the run's weights or sequences may cross."""
    matrix = measure_matmul_flops(ranks, matmul, meta_model.storage.compute)
    logger.info(f"Each rank multiplies large matrices at {matrix / 1e9:,.0f} GFLOP/s.")
    if ranks.world_size == 1:
        return MeasuredSpeeds(matrix)
    setup = make_memory_planner(settings, meta_model, lengths, ranks).fastest_plan().setup
    groups = gathered_group_sizes(setup)
    if groups and setup.strategy == "fsdp":
        groups.update(groups_of_whole_nodes(ranks))
    gathers = {size: measure_all_gather(ranks, size) for size in sorted(groups, reverse=True)}
    split = setup.sequence_parallel
    exchanges = {split: measure_all_to_all(ranks, split)} if split > 1 else {}
    for name, links in (("all-gather", gathers), ("all-to-all", exchanges)):
        if rates := [f"{link} among {size} ranks" for size, link in links.items() if size > 1]:
            logger.info(f"An {name} moves {', and '.join(rates)}.")
    return MeasuredSpeeds(matrix, gathers, exchanges)


def _check_modules_to_save(meta_model: MetaModel, source: ModelSource) -> None:
    """Linear layers that are trained whole can't be 4-bit, here or where the adapter is loaded."""
    is_four_bit = meta_model.lora_config and source.settings.quantization in ("nf4", "fp4")
    if not (is_four_bit and (layers := layers_to_leave_unquantized(meta_model.model, meta_model.bare))):
        return
    if stored_bnb_quant_type(source.config, source.settings):
        raise InputError(
            f"--lora_modules_to_save trains {', '.join(layers)} whole, but the base is stored in 4 bits.",
            "Give the unquantised model; it is quantised while loading.",
        )
    skipped = [*layers, embedding_and_head_names(meta_model.bare)[1]]
    logger.warning(
        f"--lora_modules_to_save trains {', '.join(layers)} whole and unquantised, so plain peft can't load this"
        " adapter onto a base that is 4-bit throughout."
        f"\nFix: Load the base with BitsAndBytesConfig(llm_int8_skip_modules={skipped}, ...), or merge the adapter."
    )


def _log_memory_plan(step: StepPlan, settings: Settings, meta_model: MetaModel, ranks: Ranks) -> None:
    asked = settings.parallel.strategy
    if asked not in ("auto", step.layout.name):
        logger.warning(f"--strategy {asked} has only one process to spread over, so this runs as single.")
    batch_size = step.planner.update_examples
    if batch_size * step.setup.sequence_parallel < ranks.world_size and not settings.data.packing:
        logger.warning(
            f"An update has {batch_size} examples, so some of {ranks.world_size} ranks idle."
            " With --sequence_parallel they would share the examples."
        )
    plan = step.memory_plan
    sampling = f" {plan.sampling.description}," if plan.sampling else ""
    shorter = (
        "--max_completion_length, which cuts completions" if sampling else "--max_length, which cuts examples"
    )
    logger.info(
        f"{'Fused kernels' if meta_model.uses_fast_path else 'Reference implementation'} in {settings.model.dtype}"
        f"{', with int8 matmuls' * (settings.model.base_matmul == 'int8')}:"
        f" {describe_memory_plan(step.setup, plan.choices)},{sampling}"
        f" about {format_bytes(plan.peak.total)} of {format_bytes(step.memory)} for each rank."
    )
    if not plan.fits:
        objective = settings.objective.objective
        command = "qlora-dist plan" + f" --objective {objective}" * (objective != DEFAULT_OBJECTIVE)
        logger.warning(
            f"This run probably won't fit in memory. `{command}` with the"
            f" same flags says what would: more ranks, --strategy fsdp, --offload true, or a lower {shorter}."
        )


@contextlib.contextmanager
def explaining_out_of_memory(plan: EnginePlan) -> Iterator[None]:
    """Turns running out of memory, where no retry is possible, into advice on the flags that take less."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise explain_out_of_memory(
            plan.step, f"It ran out of memory: {str(error).splitlines()[0]}"
        ) from error


def require_same_on_all_ranks(ranks: Ranks, what: str, own: T) -> T:
    """Returns rank 0's value, and refuses any other. A rank with None has no opinion."""
    values = ranks.gather(own)
    for rank, value in enumerate(values):
        if value not in (None, values[0]):
            raise InputError(
                f"Rank {rank} sees other content in the {what} than rank 0.",
                "Give every node the same files. In a script, seed whatever shuffles or splits the rows.",
            )
    return values[0]
