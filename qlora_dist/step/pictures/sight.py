"""Lays the tower's outputs over a pass's placeholders, with the positions and masks that go with them."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from qlora_dist.model.towers import find_decoder
from qlora_dist.model.vision.families import FAMILIES, two_way_layers
from qlora_dist.ops.segments import to_device
from qlora_dist.ops.two_way import TwoWaySpan
from qlora_dist.parallel.sequence import RowSharers
from qlora_dist.step.pictures.positions import AxisPositions, picture_runs
from qlora_dist.step.pictures.tower import Tower


@dataclass(frozen=True)
class Scene:
    """The sequences of one pass."""

    sequences: Sequence[np.ndarray]
    """Whole, from their first token."""
    places: Sequence[np.ndarray]
    """For each, where its last tokens lie in the pass, counted through all rows. The others are in a cache."""


@dataclass
class Shown:
    inputs: dict[str, Any]
    two_way: list[TwoWaySpan] = field(default_factory=list)
    two_way_needs_window: bool = False


class Sight:
    def __init__(
        self, model: PreTrainedModel, tower: Tower, sharers: RowSharers | None, *, packs: bool
    ) -> None:
        self.tower = tower
        self._model = model
        self._sharers = sharers
        self._packs = packs
        self._two_way = two_way_layers(model.config)
        has_axes = hasattr(model.base_model, "get_rope_index")
        self._positions = AxisPositions(model, tower.gallery) if has_axes else None

    @contextlib.contextmanager
    def showing(self, inputs: dict[str, Any], scene: Scene, *, training: bool) -> Iterator[Shown]:
        """`inputs` are those of whole rows, with keys among the ids. Run the model inside, on what this gives."""
        ids = inputs["input_ids"]
        shown = Shown(inputs | {"input_ids": ids.masked_fill(ids < 0, self._model.config.image_token_id)})
        if self._positions and any((sequence < 0).any() for sequence in scene.sequences):
            shown.inputs["position_ids"] = self._lay_positions(self._positions, scene, ids)
        if self._two_way != "no layer" and self._packs:
            shown.two_way = _two_way_spans(scene, ids)
            shown.two_way_needs_window = self._two_way == "windowed layers"
        elif self._two_way != "no layer" and ids.shape[1] > 1:
            shown.inputs[str(FAMILIES[self._model.config.model_type].token_types)] = (ids < 0).long()

        adapters = self._adapt(ids.device, training)
        own = self._sharers.own_span(ids.numel()) if self._sharers else slice(0, ids.numel())
        places, outputs = self._look(scene, own, ids.device)
        replace = functools.partial(_lay_over, places, outputs, adapters)
        with find_decoder(self._model).register_forward_pre_hook(replace, with_kwargs=True):
            yield shown

    def _adapt(self, device: torch.device, training: bool) -> Tensor | None:
        """Every rank does this in every pass, with a picture or without, since the adapters may be sharded."""
        if not self.tower.plan.is_adapted:
            return None
        empty = torch.zeros(0, device=device, requires_grad=True)
        flat = torch.cat([self._model.get_submodule(path)(empty) for path in self.tower.plan.paths])
        self.tower.adapt(flat, training=training)
        return flat

    def _look(
        self, scene: Scene, own: slice, device: torch.device
    ) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The placeholders' places within `own`, in order, and the tower's output [depths, places, width] there."""
        outputs: dict[int, Tensor] = {}
        rows: dict[int, Tensor] = {}
        for sequence, places in zip(scene.sequences, scene.places, strict=True):
            ids = sequence[len(sequence) - len(places) :]
            seen: dict[int, int] = {}
            for run in picture_runs(ids):
                key, start, count = int(ids[run.start]), int(places[run.start]), run.stop - run.start
                # A picture may be several runs, with its tiles' or lines' own tokens between them.
                before = seen.get(key, 0)
                seen[key] = before + count
                first, stop = max(start, own.start), min(start + count, own.stop)
                if first < stop and first - own.start not in rows:
                    outputs[key] = outputs[key] if key in outputs else self.tower.output(key)
                    offset = before % outputs[key].shape[1] - start
                    rows[first - own.start] = outputs[key][:, first + offset : stop + offset]
        if not rows:
            return None, None
        starts = sorted(rows)
        where = np.concatenate([np.arange(start, start + rows[start].shape[1]) for start in starts])
        return to_device(where, device), torch.cat([rows[start] for start in starts], dim=1)

    @staticmethod
    def _lay_positions(positions: AxisPositions, scene: Scene, ids: Tensor) -> Tensor:
        laid = np.zeros((3, ids.numel()), np.int64)
        for sequence, places in zip(scene.sequences, scene.places, strict=True):
            laid[:, places] = positions.of(sequence)[:, len(sequence) - len(places) :]
        return to_device(laid.reshape(3, *ids.shape), ids.device)


def _two_way_spans(scene: Scene, ids: Tensor) -> list[TwoWaySpan]:
    spans: dict[int, TwoWaySpan] = {}
    for sequence, places in zip(scene.sequences, scene.places, strict=True):
        for run in picture_runs(sequence) if len(places) == len(sequence) else ():
            if (start := int(places[run.start])) not in spans:
                row, column = divmod(start, ids.shape[1])
                keys = to_device(places[: run.stop] % ids.shape[1], ids.device)
                spans[start] = TwoWaySpan(row, slice(column, column + run.stop - run.start), keys)
    return list(spans.values())


def _lay_over(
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
        is_picture = embedded.new_zeros(embedded.shape[:2].numel(), dtype=torch.bool).index_fill_(
            0, places, True
        )
        changes |= {
            "visual_pos_masks": is_picture.view(embedded.shape[:2]),
            "deepstack_visual_embeds": deeper,
        }
    return args, kwargs | changes
