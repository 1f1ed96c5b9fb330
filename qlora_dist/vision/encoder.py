"""Runs the vision encoder, caches its outputs, and puts them in the place of the image tokens."""

import contextlib
import dataclasses
import functools
import inspect
import logging
import os
import tempfile
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn, uint8
from transformers import PreTrainedModel

from qlora_dist.config.data import DataSettings
from qlora_dist.data.cache import ImageStore, cache_key, cache_root
from qlora_dist.data.images import ImageInfo, load_verified_image
from qlora_dist.data.prepare import PreparedData
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.distributed.sequence_parallel import SequenceParallelGroup
from qlora_dist.distributed.strategy import DDPStrategy, ParallelLayout
from qlora_dist.kernels.attention import BidirectionalSpan, to_device
from qlora_dist.models.block_wrappers import checkpoint_blocks
from qlora_dist.models.load import WeightLoader, WeightReader, WeightStoragePolicy
from qlora_dist.models.lora import replace_meta_parameters
from qlora_dist.models.meta_model import VisionEncoderPlan
from qlora_dist.models.patching import FusedLayerConfig, fuse_frozen_layers
from qlora_dist.models.skeleton import find_decoder, is_adapter_tensor
from qlora_dist.models.weight_files import WeightFiles
from qlora_dist.runtime.host_memory import format_bytes
from qlora_dist.vision.processor import VISION_FAMILIES, LazyImageProcessor, bidirectional_image_layers

logger = logging.getLogger(__name__)


# Pillow and numpy let go of the interpreter's lock. A decoded image may take 50 MB.
_PREFETCH_THREADS = 4
_PREFETCH_DEPTH = 8

LoadedImage = Tensor | dict[str, Tensor]
"""An image's cached features, or the vision encoder's inputs for it."""


class ImagePrefetcher:
    """Reads and decodes the next few images in threads, while the step runs."""

    def __init__(self, prepare: Callable[[int], LoadedImage], *, is_on_cpu: bool) -> None:
        self._prepare = prepare
        self._pool = ThreadPoolExecutor(1 if is_on_cpu else _PREFETCH_THREADS, "images")
        self._started: dict[int, Future[LoadedImage]] = {}
        self._waiting: deque[int] = deque()

    def prefetch(self, keys: Iterable[int]) -> None:
        """Starts to load these images, which come next in about this order."""
        wanted = dict.fromkeys(keys)
        for key in self._started.keys() - wanted.keys():
            self._started.pop(key).cancel()
        self._waiting = deque(key for key in wanted if key not in self._started)
        self._fill_prefetch_queue()

    def get_image(self, key: int) -> LoadedImage:
        started = self._started.pop(key, None)
        if started is None and key in self._waiting:
            self._waiting.remove(key)
        self._fill_prefetch_queue()
        return started.result() if started else self._prepare(key)

    def _fill_prefetch_queue(self) -> None:
        while self._waiting and len(self._started) < _PREFETCH_DEPTH:
            key = self._waiting.popleft()
            self._started[key] = self._pool.submit(self._prepare, key)


class ImageFeatureCache:
    """A frozen vision encoder's outputs on disk, which ranks, epochs and restarts share.

    Nothing is evicted: epochs go round in a cycle, so each entry would be lost just before its turn.
    """

    def __init__(self, folder: Path, budget: int, writers: int) -> None:
        self._folder = folder
        self._budget = budget
        used = sum(it.stat().st_size for it in folder.glob("*.safetensors"))
        self._room = (budget - used) // writers
        self._is_closed = not budget

    def read(self, key: int) -> Tensor | None:
        """Returns an image's cached features, or None if they are absent or damaged."""
        try:
            with safe_open(self._file_path(key), "pt") as file:
                output = file.get_tensor("output").clone()
                return output if file.metadata() == _tensor_checksum(output) else None
        except (OSError, SafetensorError):
            return None

    def write(self, key: int, output: Tensor) -> None:
        if self._is_closed:
            return
        if output.nbytes > self._room:
            self._stop_caching(
                f"The cached image features fill --image_cache_gib, which is {format_bytes(self._budget)}"
            )
            return
        self._room -= output.nbytes
        output = output.cpu().contiguous()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder) as draft:
                Path(draft, "output").write_bytes(save({"output": output}, _tensor_checksum(output)))
                Path(draft, "output").replace(self._file_path(key))
        except OSError as error:
            self._stop_caching(
                f"No more image features can be cached in {self._folder} ({os.strerror(error.errno or 0)})"
            )

    def _stop_caching(self, cause: str) -> None:
        logger.warning(
            f"{cause}. Further images go through the vision encoder each time, which is only slower."
        )
        self._is_closed = True

    def _file_path(self, key: int) -> Path:
        return self._folder / f"{-key:x}.safetensors"


def _tensor_checksum(output: Tensor) -> dict[str, str]:
    return {"crc32": str(zlib.crc32(output.view(uint8).numpy().data))}


@dataclass(frozen=True)
class ImageSource:
    """The images that a model will be shown, with their processor and feature cache."""

    image_store: Mapping[int, ImageInfo]
    processor: LazyImageProcessor
    kept: ImageFeatureCache | None = None


class VisionEncoder:
    """The loaded vision tower and projector. Each image goes through alone, so no batch affects its features."""

    def __init__(
        self,
        plan: VisionEncoderPlan,
        images: ImageSource,
        files: WeightFiles,
        dtype: torch.dtype,
        ranks: Ranks,
    ) -> None:
        self.plan = plan
        self.image_store = images.image_store
        self.tokens_computed = 0
        self._processor = images.processor
        self._feature_cache = None if plan.is_adapted else images.kept
        self._dtype = dtype
        self._device = ranks.device.torch
        self._tick = ranks.watchdog.tick
        self._prefetcher = ImagePrefetcher(self._load_image, is_on_cpu=ranks.device.is_cpu)
        self._get_image_features = plan.model.base_model.get_image_features
        self._adapters = self._detach_adapter_weights()
        self._load_weights(files, dataclasses.replace(Ranks.alone(), device=ranks.device))

    def prefetch(self, keys: Iterable[int]) -> None:
        self._prefetcher.prefetch(keys)

    def set_adapter_weights(self, flat: Tensor, *, training: bool) -> None:
        """Uses these adapter weights, which are the language model's flat tensor, until the next call."""
        parts = flat.split([shape.numel() for _, shape in self._adapters])
        for (module, shape), part in zip(self._adapters, parts, strict=True):
            module.weight = part.view(shape)
        for module in self.plan.model.modules():
            if hasattr(module, "lora_dropout"):
                module.lora_dropout.train(training)

    def image_features(self, key: int) -> Tensor:
        """Returns [depths, tokens, width]: the image's embeddings, then Qwen3-VL's deepstack features."""
        self._tick()
        prepared = self._prefetcher.get_image(key)
        if isinstance(prepared, Tensor):
            return to_device(prepared, self._device)
        with torch.set_grad_enabled(self.plan.is_adapted and torch.is_grad_enabled()):
            features = self._get_image_features(
                **{name: to_device(it, self._device) for name, it in prepared.items()}
            )
        depths = (features.pooler_output, *(features.get("deepstack_features") or ()))
        output = torch.stack(
            [(it if isinstance(it, Tensor) else torch.cat(it)).flatten(0, -2) for it in depths]
        )
        if output.shape[1] != self.image_store[key].tokens:
            raise RuntimeError(
                f"The vision encoder gives {output.shape[1]} tokens for {self.image_store[key].path}, and the processor"
                f" {self.image_store[key].tokens}. The processor's files don't fit config.json."
            )
        self.tokens_computed += output.shape[1]
        output = output.to(self._dtype)
        if self._feature_cache:
            self._feature_cache.write(key, output)
        return output

    def _load_image(self, key: int) -> LoadedImage:
        """Loads an image's cached features or, failing that, the encoder's inputs."""
        if self._feature_cache and (output := self._feature_cache.read(key)) is not None:
            return output
        inputs = self._processor.model_inputs(load_verified_image(self.image_store[key].path, key))
        return {
            name: inputs[name]
            for name in inspect.signature(self._get_image_features).parameters
            if name in inputs
        }

    def _detach_adapter_weights(self) -> list[tuple[nn.Module, torch.Size]]:
        """Deletes the adapters' own weights, and lists their modules in the order of the flat tensor."""
        found = []
        for path in self.plan.paths:
            for name, tensor in list(self.plan.model.get_submodule(path).named_parameters(prefix=path)):
                if is_adapter_tensor(name):
                    module = self.plan.model.get_submodule(name.removesuffix(".weight"))
                    del module.weight
                    found.append((module, tensor.shape))
        return found

    def _load_weights(self, files: WeightFiles, alone: Ranks) -> None:
        model, bare = self.plan.model, self.plan.bare
        replace_meta_parameters(model)
        model.requires_grad_(False).eval()
        reader = WeightReader(files, bare)
        # Only what the checkpoint itself holds in 4 bits stays so.
        packed = frozenset(name for name, _ in bare.named_parameters() if reader.is_packed(name))
        storage = dataclasses.replace(
            WeightStoragePolicy.for_model(bare, self._dtype, "none", widens=False), quantized=packed
        )
        whole = DDPStrategy(ParallelLayout("single"), alone)
        loader = WeightLoader(model, reader, storage, self._device, whole, alone)
        for unit in map(model.get_submodule, self.plan.paths):
            loader.load_unit(unit)
            fuse_frozen_layers(unit, FusedLayerConfig(self._dtype, frozenset()), every_one=True)
            whole.shard(unit, set(), "root")
        if self.plan.is_adapted:
            checkpoint_blocks(self.plan.blocks)


def with_image_sizes(tower: VisionEncoderPlan, image_store: Mapping[int, ImageInfo]) -> VisionEncoderPlan:
    """Adds to a vision encoder's plan the image sizes that its memory depends on."""
    if isinstance(image_store, ImageStore):
        values, tokens = image_store.table["pixel_values"], image_store.table["tokens"]
        most, densest = values.max(), (values / tokens).max()
    else:
        most = max(it.pixel_values for it in image_store.values())
        densest = max(it.pixel_values / it.tokens for it in image_store.values())
    return dataclasses.replace(tower, most_pixel_values=int(most), pixel_values_per_token=float(densest))


def build_image_source(
    data: PreparedData,
    processor: LazyImageProcessor | None,
    settings: DataSettings,
    model_fingerprint: str,
    dtype: str,
    ranks: Ranks,
) -> ImageSource | None:
    """Builds a run's image source, with a feature cache named by all that the features depend on."""
    if not (processor and data.image_store):
        return None
    computed_by = (model_fingerprint, processor.identity, dtype, ranks.device.name, torch.__version__)
    name = cache_key([computed_by, data.fingerprint, data.eval_fingerprint])
    folder = cache_root(settings.cache_dir) / "tower-outputs" / name
    kept = ImageFeatureCache(folder, int(settings.image_cache_gib * 2**30), ranks.world_size)
    return ImageSource(data.image_store, processor, kept)


def image_token_spans(ids: np.ndarray) -> list[slice]:
    """Finds each run of one image's placeholder tokens."""
    edges = np.flatnonzero(np.diff(np.minimum(ids, 0), prepend=0, append=0)).tolist()
    return [slice(start, stop) for start, stop in zip(edges, edges[1:], strict=False) if ids[start] < 0]  # noqa: RUF007


class MRopePositions:
    """Computes position ids along time, height and width, for models with multimodal RoPE."""

    def __init__(self, model: PreTrainedModel, image_store: Mapping[int, ImageInfo]) -> None:
        self._model = model
        self._image_store = image_store
        self._within = functools.lru_cache(1024)(self._image_rope_index)

    def position_ids(self, ids: np.ndarray) -> np.ndarray:
        """Returns [3, tokens] positions. The text after an image goes on from the image's highest position."""
        positions = np.tile(np.arange(len(ids)), (3, 1))
        for run in image_token_spans(ids):
            image = self._image_store[int(ids[run.start])]
            within = self._within(image.tokens, image.grid)
            count = run.stop - run.start
            positions[:, run] = positions[0, run.start] + within[:, :count]
            positions[:, run.stop :] += within.max() + 1 - count
        return positions

    def _image_rope_index(self, tokens: int, grid: tuple[int, ...]) -> np.ndarray:
        positions, _ = self._model.base_model.get_rope_index(
            input_ids=torch.full((1, tokens), self._model.config.image_token_id),
            mm_token_type_ids=torch.ones(1, tokens, dtype=torch.int32),
            image_grid_thw=torch.tensor([grid]),
        )
        return positions[:, 0].numpy()


@dataclass(frozen=True)
class SequencePlacement:
    """The sequences of one forward pass, and where their tokens lie in its input."""

    sequences: Sequence[np.ndarray]
    """Each whole sequence, from its first token."""
    places: Sequence[np.ndarray]
    """For each, where its last tokens lie in the flattened input. The rest are in the KV cache."""


@dataclass
class MultimodalInputs:
    """A forward pass's inputs, with the spans of image tokens that attend bidirectionally."""

    inputs: dict[str, Any]
    two_way: list[BidirectionalSpan] = field(default_factory=list)
    bidirectional_needs_window: bool = False


class VisionInputs:
    """Puts image features, positions and attention masks into a language model's forward pass."""

    def __init__(
        self,
        model: PreTrainedModel,
        tower: VisionEncoder,
        sp_group: SequenceParallelGroup | None,
        *,
        packs: bool,
    ) -> None:
        self.tower = tower
        self._model = model
        self._sp_group = sp_group
        self._packs = packs
        self._bidirectional = bidirectional_image_layers(model.config)
        has_axes = hasattr(model.base_model, "get_rope_index")
        self._positions = MRopePositions(model, tower.image_store) if has_axes else None

    @contextlib.contextmanager
    def inject_images(
        self, inputs: dict[str, Any], placement: SequencePlacement, *, training: bool
    ) -> Iterator[MultimodalInputs]:
        """Yields the model's inputs, and replaces the image tokens' embeddings while the model runs inside.

        `inputs` are those of the whole micro-batch, with image keys among the ids.
        """
        ids = inputs["input_ids"]
        multimodal = MultimodalInputs(
            inputs | {"input_ids": ids.masked_fill(ids < 0, self._model.config.image_token_id)}
        )
        if self._positions and any((sequence < 0).any() for sequence in placement.sequences):
            multimodal.inputs["position_ids"] = self._mrope_position_ids(self._positions, placement, ids)
        if self._bidirectional != "no layer" and self._packs:
            multimodal.two_way = _bidirectional_spans(placement, ids)
            multimodal.bidirectional_needs_window = self._bidirectional == "windowed layers"
        elif self._bidirectional != "no layer" and ids.shape[1] > 1:
            multimodal.inputs[str(VISION_FAMILIES[self._model.config.model_type].token_types)] = (
                ids < 0
            ).long()

        adapters = self._share_adapter_weights(ids.device, training)
        own = self._sp_group.local_span(ids.numel()) if self._sp_group else slice(0, ids.numel())
        places, outputs = self._gather_image_features(placement, own, ids.device)
        replace = functools.partial(_merge_image_embeddings, places, outputs, adapters)
        with find_decoder(self._model).register_forward_pre_hook(replace, with_kwargs=True):
            yield multimodal

    def _share_adapter_weights(self, device: torch.device, training: bool) -> Tensor | None:
        """Hands the encoder its adapters. They may be sharded, so every rank does this in every pass."""
        if not self.tower.plan.is_adapted:
            return None
        empty = torch.zeros(0, device=device, requires_grad=True)
        flat = torch.cat([self._model.get_submodule(path)(empty) for path in self.tower.plan.paths])
        self.tower.set_adapter_weights(flat, training=training)
        return flat

    def _gather_image_features(
        self, placement: SequencePlacement, own: slice, device: torch.device
    ) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """Returns the placeholders' positions within `own`, and their features [depths, positions, width]."""
        outputs: dict[int, Tensor] = {}
        rows: dict[int, Tensor] = {}
        for sequence, places in zip(placement.sequences, placement.places, strict=True):
            ids = sequence[len(sequence) - len(places) :]
            seen: dict[int, int] = {}
            for run in image_token_spans(ids):
                key, start, count = int(ids[run.start]), int(places[run.start]), run.stop - run.start
                # An image may be several runs, with its tiles' or lines' own tokens between them.
                before = seen.get(key, 0)
                seen[key] = before + count
                first, stop = max(start, own.start), min(start + count, own.stop)
                if first < stop and first - own.start not in rows:
                    outputs[key] = outputs[key] if key in outputs else self.tower.image_features(key)
                    offset = before % outputs[key].shape[1] - start
                    rows[first - own.start] = outputs[key][:, first + offset : stop + offset]
        if not rows:
            return None, None
        starts = sorted(rows)
        where = np.concatenate([np.arange(start, start + rows[start].shape[1]) for start in starts])
        return to_device(where, device), torch.cat([rows[start] for start in starts], dim=1)

    @staticmethod
    def _mrope_position_ids(positions: MRopePositions, placement: SequencePlacement, ids: Tensor) -> Tensor:
        laid = np.zeros((3, ids.numel()), np.int64)
        for sequence, places in zip(placement.sequences, placement.places, strict=True):
            laid[:, places] = positions.position_ids(sequence)[:, len(sequence) - len(places) :]
        return to_device(laid.reshape(3, *ids.shape), ids.device)


def _bidirectional_spans(placement: SequencePlacement, ids: Tensor) -> list[BidirectionalSpan]:
    spans: dict[int, BidirectionalSpan] = {}
    for sequence, places in zip(placement.sequences, placement.places, strict=True):
        for run in image_token_spans(sequence) if len(places) == len(sequence) else ():
            if (start := int(places[run.start])) not in spans:
                row, column = divmod(start, ids.shape[1])
                keys = to_device(places[: run.stop] % ids.shape[1], ids.device)
                spans[start] = BidirectionalSpan(row, slice(column, column + run.stop - run.start), keys)
    return list(spans.values())


def _merge_image_embeddings(
    places: Tensor | None,
    outputs: Tensor | None,
    adapters: Tensor | None,
    decoder: nn.Module,
    args: tuple,
    kwargs: dict[str, Any],
) -> tuple[tuple, dict[str, Any]]:
    embedded = kwargs["inputs_embeds"]
    if adapters is not None:
        # So that the adapters get a gradient on every rank, if only one of zeros.
        embedded = embedded + adapters[:0].sum().to(embedded.dtype)
    if places is None or outputs is None:
        return args, kwargs | {"inputs_embeds": embedded}
    first, *deeper = outputs.to(embedded.dtype)
    changes = {"inputs_embeds": embedded.flatten(0, 1).index_copy(0, places, first).view_as(embedded)}
    if deeper:
        assert "deepstack_visual_embeds" in inspect.signature(decoder.forward).parameters
        is_image = embedded.new_zeros(embedded.shape[:2].numel(), dtype=torch.bool).index_fill_(
            0, places, True
        )
        changes |= {
            "visual_pos_masks": is_image.view(embedded.shape[:2]),
            "deepstack_visual_embeds": deeper,
        }
    return args, kwargs | changes
