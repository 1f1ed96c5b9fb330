"""What a run or a command decides about its pictures, before any weight is read."""

import dataclasses
from collections.abc import Mapping

import torch

from qlora_dist.config.data import DataSettings
from qlora_dist.data.cache.entries import cache_key, cache_root
from qlora_dist.data.pictures.gallery import Gallery, Picture
from qlora_dist.data.prepare import PreparedData
from qlora_dist.model.vision.processor import PictureProcessor
from qlora_dist.model.vision.tower import TowerPlan
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.step.pictures.kept import KeptOutputs
from qlora_dist.step.pictures.tower import Pictures


def sized_for(tower: TowerPlan, gallery: Mapping[int, Picture]) -> TowerPlan:
    """With the sizes that its memory depends on."""
    if isinstance(gallery, Gallery):
        values, tokens = gallery.table["pixel_values"], gallery.table["tokens"]
        most, densest = values.max(), (values / tokens).max()
    else:
        most = max(it.pixel_values for it in gallery.values())
        densest = max(it.pixel_values / it.tokens for it in gallery.values())
    return dataclasses.replace(tower, most_pixel_values=int(most), pixel_values_per_token=float(densest))


def pictures_of_run(
    data: PreparedData,
    processor: PictureProcessor | None,
    settings: DataSettings,
    model_fingerprint: str,
    dtype: str,
    ranks: Ranks,
) -> Pictures | None:
    """With a folder for the tower's outputs, named by all that those depend on."""
    if not (processor and data.gallery):
        return None
    computed_by = (model_fingerprint, processor.identity, dtype, ranks.device.name, torch.__version__)
    name = cache_key([computed_by, data.fingerprint, data.eval_fingerprint])
    folder = cache_root(settings.cache_dir) / "tower-outputs" / name
    kept = KeptOutputs(folder, int(settings.image_cache_gib * 2**30), ranks.world_size)
    return Pictures(data.gallery, processor, kept)
