"""A merge from start to end: decide, fold the adapter in, write what a server needs, check, publish."""

import collections
import copy
import json
import logging
import math
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from qlora_dist.checkpoint.record import RECORD_FILE
from qlora_dist.checkpoint.saved_adapter import MERGE_FILE, SavedAdapter, open_adapter
from qlora_dist.checkpoint.written import LIST_FILE, adapter_digest, find_change, list_bytes
from qlora_dist.config.commands.merge import MergeSettings
from qlora_dist.config.model import ModelSettings
from qlora_dist.config.settings import build_part
from qlora_dist.data.framing import saved_templates
from qlora_dist.data.render.prompt_format import PromptFormat
from qlora_dist.errors import InputError
from qlora_dist.export import verify
from qlora_dist.export.base import DenseWeights
from qlora_dist.export.destination import appearing_whole, refuse_occupied
from qlora_dist.export.fold import Merger
from qlora_dist.model.quantization.quantize import stored_quantization
from qlora_dist.model.skeleton import base_name, build_skeleton
from qlora_dist.model.source import ModelSource, open_model
from qlora_dist.model.towers import towers_of
from qlora_dist.model.vision.processor import open_processor
from qlora_dist.model.weights.companions import copy_companions
from qlora_dist.model.weights.files import WeightFiles
from qlora_dist.model.weights.load import Storage
from qlora_dist.model.weights.reader import WeightReader
from qlora_dist.model.weights.save import WeightWriter, save_configs, save_tokenizer
from qlora_dist.reporting.model_card import CARD_FILE, merged_card
from qlora_dist.runtime.files import json_bytes
from qlora_dist.runtime.memory import return_freed_memory

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 32
_MOST_ROUNDING = 0.25
"""Of the adapter's effect. A type that rounds by more doesn't keep the fine-tune."""
# Other tokens, and the values inside a block, may be larger than what the probe saw.
_FLOAT16_HEADROOM = 2


class _TooNarrow(Exception):
    def __init__(self, wider: str) -> None:
        self.wider = wider


@dataclass(frozen=True, kw_only=True)
class MergeResult:
    """Differences are shares of the output of a block, the embedding or the head, for the median token."""

    merge_base: str
    quantization: str
    dtype: str
    difference: float
    """The largest between the written model and the base with the unmerged adapter."""
    adapter_effect: float
    """The largest that the adapter makes."""
    rounding_share: float
    """The first over the second, in all adapted parts together."""
    difference_from_trained: float | None
    """With merge_base original: the largest between that base and the one that was trained against."""


def merge_adapter(adapter: Path, output_dir: Path, **options: object) -> MergeResult:
    """Merge as `qlora-dist merge` does. `options` are its other flags."""
    flags = {"adapter": str(adapter), "output_dir": str(output_dir), **options}
    return run_merge(build_part(MergeSettings, flags))


def run_merge(settings: MergeSettings) -> MergeResult:
    """With no dtype, in the base's type or the narrowest wider one that keeps the fine-tune."""
    asked = settings.dtype
    while True:
        try:
            return _merge_in(asked, settings)
        except _TooNarrow as narrow:
            asked = narrow.wider  # type: ignore[assignment]


def _merge_in(asked: str, settings: MergeSettings) -> MergeResult:
    return_freed_memory()
    target, trust = Path(settings.output_dir).expanduser().resolve(), settings.trust_remote_code
    refuse_occupied(target)
    adapter = open_adapter(Path(settings.adapter))
    located = adapter.base_settings(settings.base_model, settings.revision)
    source = open_model(ModelSettings(**located, trust_remote_code=trust))
    quantization = _trained_quantization(settings, adapter, source)

    bare = build_skeleton(source.config, torch.float32, trust)
    if with_towers := adapter.changes_towers(bare):
        bare = build_skeleton(source.config, torch.float32, trust, with_towers=True)
    merged = build_skeleton(adapter.model_config(source, bare), torch.float32, trust, with_towers=with_towers)
    model = adapter.attach(copy.deepcopy(merged), with_towers=with_towers)
    tensors = adapter.tensors_for(model, with_towers=with_towers)
    vocab_size = merged.config.get_text_config().vocab_size
    tokenizer = adapter.tokenizer(source)
    prompts = (
        PromptFormat.from_json(adapter.record.prompt_format)
        if adapter.record
        else PromptFormat.default(tokenizer)
    )
    compute = getattr(torch, adapter.record.settings["dtype"] if adapter.record else "float32")
    files = WeightFiles(source.weight_files(), source.config)
    reader = WeightReader(files, bare, vocab_size)
    adapter.refuse_wrong_base(source, files)
    base = DenseWeights(reader, merged, quantization, compute)
    for name, _ in model.named_parameters(remove_duplicate=False):
        if name not in tensors and ".original_module." not in name:
            base.require(base_name(name))

    dtype, dtypes = _written_types(asked, merged, base)
    size = sum(tensor.numel() * dtypes[name].itemsize for name, tensor in merged.named_parameters())
    size += sum(math.prod(files.shapes[key]) * files.dtype(key).itemsize for key in reader.other_keys())
    into_original = settings.merge_base == "original"
    form = "unquantised" if into_original or not base.quantized else f"dequantised from {quantization}"
    logger.info(f"Merging the adapter in {adapter.folder} with {source.settings.base_model}, {form}.")
    merger = Merger(model, tensors, base, dtypes, _ties(merged), into_original=into_original)
    with appearing_whole(target, size) as folder:
        evidence = merger.fold(WeightWriter(folder, merged, reader), _probe_tokens(adapter, vocab_size))
        for config in (merged.config, merged.config.get_text_config()):
            config.dtype = dtype
            if merger.is_untied:
                config.tie_word_embeddings = False
        save_configs(folder, merged, source, prompts.stop_token_ids)
        template = saved_templates(prompts, tokenizer)
        save_tokenizer(folder, tokenizer, template)
        _save_scaled_processor(folder, adapter, source)
        copy_companions(folder, source, tokenizer, template)
        if adapter.record:
            # It has the run's prompt format, for `evaluate` and `generate`.
            shutil.copyfile(adapter.folder / RECORD_FILE, folder / RECORD_FILE)
        logger.info("Reading the merged model back, to check it.")
        differences = verify.check_files(folder, evidence, reader, dtype, trust, with_towers=with_towers)
        result = MergeResult(
            merge_base=settings.merge_base,
            quantization=quantization,
            dtype=str(dtype).removeprefix("torch."),
            difference=max(it.error for it in differences),
            adapter_effect=max(it.effect for it in differences),
            rounding_share=verify.rounding_share(differences),
            difference_from_trained=max(merger.from_trained, default=None),
        )
        if settings.dtype == "auto" and result.rounding_share > _MOST_ROUNDING and dtype != torch.float32:
            wider = _wider_type(dtype, result.rounding_share, evidence)
            logger.info(
                f"Rounding to {result.dtype} would blur the fine-tune by {result.rounding_share:.0%}, so it is"
                f" merged again, in {wider}."
            )
            raise _TooNarrow(wider)
        card = merged_card(
            adapter.record.settings if adapter.record else None,
            located["base_model"],
            result.dtype,
            type(merged).__name__,
            sees_images=any(adapter.folder.glob("*processor_config.json")),
        )
        (folder / CARD_FILE).write_bytes(card)
        (folder / MERGE_FILE).write_bytes(
            json_bytes(vars(result) | {"adapter_sha256": adapter_digest(adapter.folder)})
        )
        (folder / LIST_FILE).write_bytes(list_bytes(folder))
    if merger.is_untied:
        logger.info("The adapter changed the embedding and the head differently, so they are no longer tied.")
    _log_result(target, result)
    return result


def _wider_type(dtype: torch.dtype, rounding_share: float, evidence: verify.Evidence) -> str:
    """float16 has three more bits than bfloat16, but a server computes in it too, and it ends at 65,504."""
    half = torch.finfo(torch.float16)
    largest = max(evidence.largest_weight, *(it.output.abs().max().item() for it in evidence.outputs))
    is_fine_enough = rounding_share * half.eps / torch.finfo(dtype).eps <= _MOST_ROUNDING
    return "float16" if is_fine_enough and _FLOAT16_HEADROOM * largest < half.max else "float32"


def _save_scaled_processor(folder: Path, adapter: SavedAdapter, source: ModelSource) -> None:
    """A server must scale pictures as the run did."""
    pixels = adapter.record.settings.get("max_image_pixels") if adapter.record else None
    if pixels and (processor := open_processor(source, source.tokenizer, pixels)):
        for name, content in processor.files.items():
            (folder / name).write_bytes(content)


def find_staleness(merged: Path, adapter: Path) -> str | None:
    """Why `merged` is not the model that this adapter was trained to be, if it isn't."""
    if change := find_change(merged):
        return change
    noted = json.loads((merged / MERGE_FILE).read_bytes()) if (merged / MERGE_FILE).is_file() else {}
    if noted.get("adapter_sha256") != adapter_digest(adapter):
        return "it is of another adapter"
    return None if noted["merge_base"] == "dequantized" else "it was merged into the original base"


def _trained_quantization(settings: MergeSettings, adapter: SavedAdapter, source: ModelSource) -> str:
    stored = stored_quantization(source.config, source.settings)
    if stored and settings.merge_base == "original":
        raise InputError(
            f"{source.settings.base_model} is stored in 4 bits, so it has no original weights.",
            "Use --merge_base dequantized.",
        )
    known = adapter.record.settings["quantization"] if adapter.record else stored
    if known and settings.quantization not in (None, known):
        raise InputError(
            f"--quantization is {settings.quantization}, but the adapter was trained against {known}.",
            "Remove the flag. For the unquantised weights, use --merge_base original.",
        )
    if not (known or settings.quantization or settings.merge_base == "original"):
        logger.warning(
            "The adapter doesn't record how its base was quantised, so it is merged into the unquantised one."
            " If it was trained with QLoRA, add --quantization nf4."
        )
    return known or settings.quantization or "none"


def _written_types(
    asked: str, merged: PreTrainedModel, base: DenseWeights
) -> tuple[torch.dtype, dict[str, torch.dtype]]:
    """The model's type, and each tensor's: what its authors keep in float32 stays so."""
    tensors = merged.state_dict(keep_vars=True)
    embedding = next(name for name, it in tensors.items() if it is merged.get_input_embeddings().weight)
    stored = base.stored_dtype(embedding)
    dtype = stored if asked == "auto" else getattr(torch, asked)
    in_float32 = Storage.of(merged, dtype, "none", widens=False).in_float32

    def written_type(name: str, tensor: Tensor) -> torch.dtype:
        if not tensor.is_floating_point():
            return tensor.dtype
        if towers_of(merged).hold(name) and name in base:
            return base.stored_dtype(name)
        is_wider = (
            name in base and name not in base.quantized and base.stored_dtype(name).itemsize > stored.itemsize
        )
        return torch.float32 if is_wider or any(re.search(it, name) for it in in_float32) else dtype

    return dtype, {name: written_type(name, tensor) for name, tensor in tensors.items()}


def _ties(skeleton: PreTrainedModel) -> dict[str, str]:
    """For each name of a tensor that has several, the first."""
    names = collections.defaultdict(list)
    for name, tensor in skeleton.named_parameters(remove_duplicate=False):
        names[tensor].append(name)
    return {name: group[0] for group in names.values() if len(group) > 1 for name in group}


def _probe_tokens(adapter: SavedAdapter, vocab_size: int) -> Tensor:
    """Random tokens, and some of those whose own rows were trained."""
    drawn = torch.randint(vocab_size, (_PROBE_TOKENS,), generator=torch.Generator().manual_seed(0)).tolist()
    return torch.tensor([drawn + adapter.trained_tokens[-_PROBE_TOKENS:]])


def _log_result(target: Path, result: MergeResult) -> None:
    logger.info(
        f"Wrote {target} in {result.dtype}. Block by block, its outputs differ from those of base plus"
        f" adapter by at most {result.difference:.3%}; the adapter itself changes them by up to"
        f" {result.adapter_effect:.3%}."
    )
    if result.difference_from_trained is not None:
        logger.warning(
            "This is not quite the model that was trained: on the original base, a block's output differs"
            f" from that model's by up to {result.difference_from_trained:.2%}."
        )
    if not result.adapter_effect:
        logger.warning("The adapter changes no block's output. Was it saved before it was trained?")
    elif result.rounding_share > _MOST_ROUNDING and result.dtype != "float32":
        logger.warning(
            f"Rounding to {result.dtype} blurs this fine-tune: its error is {result.rounding_share:.0%} of"
            " the adapter's whole effect.\nFix: Leave --dtype out, and the merge takes a type that keeps it."
        )
