"""`merge` and `rename`: write a stand-alone model or a renamed adapter, whole and verified or not at all."""

import contextlib
import copy
import dataclasses
import gc
import json
import logging
import math
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from huggingface_hub import try_to_load_from_cache
from torch import Tensor
from transformers import PreTrainedModel

from qlora_dist.checkpoint.adapter import MERGE_FILE, SavedAdapter, open_adapter
from qlora_dist.checkpoint.folder import (
    MERGED_FOLDER,
    adapter_digest,
    find_checksum_mismatch,
    lock_run_folder,
    staging_folder,
    write_checksums,
)
from qlora_dist.checkpoint.format import ADAPTER_CONFIG_FILE, ADAPTER_FILE, RUN_RECORD_FILE
from qlora_dist.checkpoint.hub import prepare_hub_repo, push_run_to_hub
from qlora_dist.checkpoint.write import serialize_adapter_config, serialize_tensors
from qlora_dist.config.commands import MergeSettings, RenameSettings
from qlora_dist.config.model import ModelSettings
from qlora_dist.config.settings import Settings, build_settings_section
from qlora_dist.data.framing import chat_templates_to_save
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.inference import trained_prompt_format
from qlora_dist.errors import ExitCode, ExplainedError, InputError
from qlora_dist.export import fold
from qlora_dist.export.fold import AdapterMerger, DequantizedWeights
from qlora_dist.models.load import WeightReader, WeightStoragePolicy
from qlora_dist.models.quantize import stored_bnb_quant_type
from qlora_dist.models.save import WeightWriter, copy_auxiliary_files, save_configs, save_tokenizer
from qlora_dist.models.skeleton import build_empty_model, get_towers, strip_peft_name
from qlora_dist.models.source import ModelSource, open_model
from qlora_dist.models.weight_files import WeightFiles
from qlora_dist.remote.inputs import locate_adapter
from qlora_dist.result import RunResult
from qlora_dist.runtime import launch
from qlora_dist.runtime.files import fsync_path, json_bytes, replace_durably
from qlora_dist.runtime.host_memory import format_bytes, return_freed_memory
from qlora_dist.training.remote_dir import open_remote_dir
from qlora_dist.training.report import MODEL_CARD_FILE, merged_model_card
from qlora_dist.vision.processor import load_image_processor

logger = logging.getLogger(__name__)

_CHECK_TOKENS = 32
_MAX_ROUNDING_SHARE = 0.25
"""Of the adapter's effect. A dtype that rounds by more doesn't keep the fine-tune."""
# Other tokens, and the values inside a block, may be larger than what the check saw.
_FLOAT16_HEADROOM = 2


class _NeedsWiderDtype(Exception):
    """Discards a merge whose rounding blurs the fine-tune, and names the dtype to try next."""

    def __init__(self, wider: str) -> None:
        self.wider = wider


@dataclass(frozen=True, kw_only=True)
class MergeResult:
    """What a merge's check measured.

    Differences are relative to the output of a block, the embedding or the LM head, for the median token.
    """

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
    return run_merge(build_settings_section(MergeSettings, flags))


def run_merge(settings: MergeSettings) -> MergeResult:
    """Merge an adapter. With no dtype, in the base's or the narrowest wider one that keeps the fine-tune."""
    asked = settings.dtype
    while True:
        try:
            return _merge_in_dtype(asked, settings)
        except _NeedsWiderDtype as narrow:
            asked = narrow.wider  # type: ignore[assignment]


def _open_adapter_and_base(
    settings: MergeSettings | RenameSettings,
) -> tuple[Path, SavedAdapter, ModelSource]:
    """Return the empty folder to write, the adapter, and its base model, whose weights are not read yet."""
    target = Path(settings.output_dir).expanduser().resolve()
    require_empty_output_dir(target)
    adapter = open_adapter(locate_adapter(settings.adapter))
    located = adapter.base_settings(settings.base_model, settings.revision)
    return target, adapter, open_model(ModelSettings(**located, trust_remote_code=settings.trust_remote_code))


def _merge_in_dtype(asked: str, settings: MergeSettings) -> MergeResult:
    return_freed_memory()
    target, adapter, source = _open_adapter_and_base(settings)
    trust = settings.trust_remote_code
    quantization = _trained_quantization(settings, adapter, source)

    bare = build_empty_model(source.config, torch.float32, trust)
    if with_towers := adapter.changes_towers(bare):
        bare = build_empty_model(source.config, torch.float32, trust, with_towers=True)
    merged = build_empty_model(
        adapter.model_config(source, bare), torch.float32, trust, with_towers=with_towers
    )
    model = adapter.attach(copy.deepcopy(merged), with_towers=with_towers)
    tensors = adapter.tensors_for(model, with_towers=with_towers)
    vocab_size = merged.config.get_text_config().vocab_size
    tokenizer = adapter.tokenizer(source)
    prompts = trained_prompt_format(adapter.record, tokenizer)
    compute = getattr(torch, adapter.record.settings["dtype"] if adapter.record else "float32")
    files = WeightFiles(source.weight_files(), source.config)
    reader = WeightReader(files, bare, vocab_size)
    adapter.refuse_wrong_base(source, files)
    base = DequantizedWeights(reader, merged, quantization, compute)
    for name, _ in model.named_parameters(remove_duplicate=False):
        if name not in tensors and ".original_module." not in name:
            base.require_weight(strip_peft_name(name))

    dtype, dtypes = _choose_output_dtypes(asked, merged, base)
    size = sum(tensor.numel() * dtypes[name].itemsize for name, tensor in merged.named_parameters())
    size += sum(math.prod(files.shapes[key]) * files.dtype(key).itemsize for key in reader.unused_keys())
    into_original = settings.merge_base == "original"
    form = "unquantised" if into_original or not base.quantized else f"dequantised from {quantization}"
    logger.info(f"Merging the adapter in {adapter.folder} with {source.settings.base_model}, {form}.")
    merger = AdapterMerger(model, tensors, base, dtypes, into_original=into_original)
    with atomic_output_dir(target, size) as folder:
        check_data = merger.merge_and_write(
            WeightWriter(folder, merged, reader), _merge_check_tokens(adapter, vocab_size)
        )
        for config in (merged.config, merged.config.get_text_config()):
            config.dtype = dtype
            if merger.is_untied:
                config.tie_word_embeddings = False
        save_configs(folder, merged, source, prompts.stop_token_ids, tokenizer.pad_token_id)
        template = chat_templates_to_save(prompts, tokenizer)
        save_tokenizer(folder, tokenizer, template)
        _save_image_processor(folder, adapter, source)
        copy_auxiliary_files(folder, source, tokenizer, template)
        if adapter.record:
            # It has the run's prompt format, for `evaluate` and `generate`.
            shutil.copyfile(adapter.folder / RUN_RECORD_FILE, folder / RUN_RECORD_FILE)
        logger.info("Reading the merged model back, to check it.")
        differences = fold.check_merged_files(
            folder, check_data, reader, dtype, trust, with_towers=with_towers
        )
        result = MergeResult(
            merge_base=settings.merge_base,
            quantization=quantization,
            dtype=str(dtype).removeprefix("torch."),
            difference=max(it.error for it in differences),
            adapter_effect=max(it.effect for it in differences),
            rounding_share=fold.rounding_share(differences),
            difference_from_trained=max(merger.errors_from_trained, default=None),
        )
        if (
            settings.dtype == "auto"
            and result.rounding_share > _MAX_ROUNDING_SHARE
            and dtype != torch.float32
        ):
            wider = _choose_wider_dtype(dtype, result.rounding_share, check_data)
            logger.info(
                f"Rounding to {result.dtype} would blur the fine-tune by {result.rounding_share:.0%}, so it is"
                f" merged again, in {wider}."
            )
            raise _NeedsWiderDtype(wider)
        card = merged_model_card(
            adapter.record.settings if adapter.record else None,
            source.settings.base_model,
            result.dtype,
            type(merged).__name__,
            takes_images=any(adapter.folder.glob("*processor_config.json")),
        )
        (folder / MODEL_CARD_FILE).write_bytes(card)
        (folder / MERGE_FILE).write_bytes(
            json_bytes(vars(result) | {"adapter_sha256": adapter_digest(adapter.folder)})
        )
        write_checksums(folder, folder)
    if merger.is_untied:
        logger.info("The adapter changed the embedding and the head differently, so they are no longer tied.")
    _log_merge_result(target, result)
    return result


def _choose_wider_dtype(dtype: torch.dtype, rounding_share: float, check_data: fold.MergeCheckData) -> str:
    """Choose float16 if its three more bits suffice and its range does too, since a server computes in it."""
    half = torch.finfo(torch.float16)
    largest = max(check_data.largest_weight, *(it.output.abs().max().item() for it in check_data.outputs))
    is_fine_enough = rounding_share * half.eps / torch.finfo(dtype).eps <= _MAX_ROUNDING_SHARE
    return "float16" if is_fine_enough and _FLOAT16_HEADROOM * largest < half.max else "float32"


def _save_image_processor(folder: Path, adapter: SavedAdapter, source: ModelSource) -> None:
    """Save the run's image processor, so that a server scales images as the run did."""
    pixels = adapter.record.settings.get("max_image_pixels") if adapter.record else None
    if pixels and (processor := load_image_processor(source, source.tokenizer, pixels)):
        for name, content in processor.files.items():
            (folder / name).write_bytes(content)


def _trained_quantization(settings: MergeSettings, adapter: SavedAdapter, source: ModelSource) -> str:
    """Return how the base was quantised in training, by the run's record, the base or the flag."""
    stored = stored_bnb_quant_type(source.config, source.settings)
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


def _choose_output_dtypes(
    asked: str, merged: PreTrainedModel, base: DequantizedWeights
) -> tuple[torch.dtype, dict[str, torch.dtype]]:
    """Return the merged model's dtype, and each tensor's: what its authors keep in float32 stays so."""
    tensors = merged.state_dict(keep_vars=True)
    embedding = next(name for name, it in tensors.items() if it is merged.get_input_embeddings().weight)
    stored = base.stored_dtype(embedding)
    dtype = stored if asked == "auto" else getattr(torch, asked)
    in_float32 = WeightStoragePolicy.for_model(merged, dtype, "none", widens=False).in_float32

    def output_dtype(name: str, tensor: Tensor) -> torch.dtype:
        if not tensor.is_floating_point():
            return tensor.dtype
        if get_towers(merged).contains(name) and name in base:
            return base.stored_dtype(name)
        is_wider = (
            name in base and name not in base.quantized and base.stored_dtype(name).itemsize > stored.itemsize
        )
        return torch.float32 if is_wider or any(re.search(it, name) for it in in_float32) else dtype

    return dtype, {name: output_dtype(name, tensor) for name, tensor in tensors.items()}


def _merge_check_tokens(adapter: SavedAdapter, vocab_size: int) -> Tensor:
    """Return the check's input: random tokens, and some of those whose own embeddings were trained."""
    drawn = torch.randint(vocab_size, (_CHECK_TOKENS,), generator=torch.Generator().manual_seed(0)).tolist()
    return torch.tensor([drawn + adapter.trained_tokens[-_CHECK_TOKENS:]])


def _log_merge_result(target: Path, result: MergeResult) -> None:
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
    elif result.rounding_share > _MAX_ROUNDING_SHARE and result.dtype != "float32":
        logger.warning(
            f"Rounding to {result.dtype} blurs this fine-tune: its error is {result.rounding_share:.0%} of"
            " the adapter's whole effect.\nFix: Leave --dtype out, and the merge takes a dtype that keeps it."
        )


def run_rename_adapter(settings: RenameSettings) -> None:
    """Write an adapter again under the names of its base's own class, so that plain peft loads it there."""
    target, adapter, source = _open_adapter_and_base(settings)
    trust = settings.trust_remote_code
    published = build_empty_model(source.config, torch.float32, trust)
    model = build_empty_model(adapter.model_config(source, published), torch.float32, trust)
    migrated = adapter.migrated_to(model)
    tensors, tokenizer = migrated.tensors, adapter.tokenizer(source)
    config = dataclasses.replace(
        migrated.config, base_model_name_or_path=source.settings.base_model, revision=source.settings.revision
    )
    with atomic_output_dir(target, sum(tensor.nbytes for tensor in tensors.values())) as folder:
        (folder / ADAPTER_FILE).write_bytes(serialize_tensors(tensors))
        (folder / ADAPTER_CONFIG_FILE).write_bytes(serialize_adapter_config(config, model))
        save_tokenizer(folder, tokenizer, tokenizer.chat_template)
        if adapter.record:
            shutil.copyfile(adapter.folder / RUN_RECORD_FILE, folder / RUN_RECORD_FILE)
        write_checksums(folder, folder)
    renamed = len(tensors.keys() - adapter.tensors.keys())
    logger.info(
        f"Wrote {target} for {type(model).__name__}: {renamed} of {len(tensors)} tensors have a new name."
    )


def merge_and_push(settings: Settings, result: RunResult) -> None:
    """Merge and push, if asked. On rank 0 alone, once the process group is gone, so that no rank waits for it."""
    if result.status != "finished" or launch.rank() != 0:
        return
    run = settings.run
    # Until this is done, a kill must not pass for success.
    launch.record_exit(ExitCode.CRASHED)
    if run.merge:
        _merge_unless_done(settings)
        if run.remote_dir:
            _upload_merged(settings, result)
    if run.push_to_hub:
        push_run_to_hub(run, prepare_hub_repo(run))
    launch.record_exit(ExitCode.FINISHED)


def _merge_unless_done(settings: Settings) -> None:
    with lock_run_folder(settings.run.output_dir, Ranks.alone()) as folder:
        merged = folder.path / MERGED_FOLDER
        if os.path.lexists(merged) and not (merged.is_dir() and not any(merged.iterdir())):
            if not (reason := why_merge_is_stale(merged, folder.path)):
                logger.info(f"{merged} holds this run's merged model already.")
                return
            logger.warning(f"{merged} can't be taken for this run's merged model: {reason}.")
            folder.move_aside([merged], "replaced")
        gc.collect()
        model = settings.model
        located = {"base_model": model.base_model, "revision": _cached_base_revision(model)}
        merge_adapter(folder.path, merged, **located, trust_remote_code=model.trust_remote_code)


def _upload_merged(settings: Settings, result: RunResult) -> None:
    with (
        lock_run_folder(settings.run.output_dir, Ranks.alone()) as folder,
        open_remote_dir(settings.replace(resume="auto"), folder) as remote,
    ):
        remote.upload_result(result)


def _cached_base_revision(model: ModelSettings) -> str | None:
    """Return the base's commit as the run cached it. By now the hub may name a newer one, or be out of reach."""
    if Path(model.base_model).expanduser().is_dir():
        return model.revision
    config = try_to_load_from_cache(model.base_model, "config.json", revision=model.revision)
    return Path(config).parent.name if isinstance(config, str) else model.revision


def why_merge_is_stale(merged: Path, adapter: Path) -> str | None:
    """Why `merged` is not the model that this adapter was trained to be, if it isn't."""
    if change := find_checksum_mismatch(merged):
        return change
    noted = json.loads((merged / MERGE_FILE).read_bytes()) if (merged / MERGE_FILE).is_file() else {}
    if noted.get("adapter_sha256") != adapter_digest(adapter):
        return "it is of another adapter"
    return None if noted["merge_base"] == "dequantized" else "it was merged into the original base"


def require_empty_output_dir(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(
            f"{target} exists already, and is not an empty folder.", "Give another --output_dir."
        )
    if target.is_mount():
        raise InputError(f"{target} is a mount point, which can't be replaced.", "Give a folder inside it.")


@contextlib.contextmanager
def atomic_output_dir(target: Path, needed_bytes: int) -> Iterator[Path]:
    """Give a hidden folder that becomes `target` if the body succeeds."""
    lock = target.with_name(f".{target.name}.lock")
    with contextlib.ExitStack() as stack:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(lock, timeout=0))
        except Timeout:
            raise InputError(f"Another merge is writing {target}.", "Give another --output_dir.") from None
        except OSError as error:
            raise InputError(
                f"Can't write {target}: {error.strerror}.", "Give another --output_dir."
            ) from None
        stack.callback(lock.unlink, missing_ok=True)
        require_empty_output_dir(target)  # Another merge may have ended meanwhile.
        staging = stack.enter_context(staging_folder(target))
        shutil.rmtree(staging)  # What a killed merge left.
        staging.mkdir()
        if (free := shutil.disk_usage(staging).free) < needed_bytes:
            raise ExplainedError(
                f"The model takes {format_bytes(needed_bytes)}, and {target.parent} has"
                f" {format_bytes(free)} free.",
                "Make room and run the same command again, or `qlora-dist merge` onto another disk.",
            )
        yield staging
        for path in staging.iterdir():
            fsync_path(path)
        replace_durably(staging, target)
