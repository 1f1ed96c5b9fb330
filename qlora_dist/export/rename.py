"""Write an adapter again under the names that its base's own class has, so that plain peft loads it there."""

import copy
import dataclasses
import logging
import shutil
from pathlib import Path

import torch

from qlora_dist.checkpoint.record import RECORD_FILE
from qlora_dist.checkpoint.saved_adapter import open_adapter
from qlora_dist.checkpoint.stored import ADAPTER_FILE
from qlora_dist.checkpoint.write import adapter_config_bytes, tensor_bytes
from qlora_dist.checkpoint.written import LIST_FILE, list_bytes
from qlora_dist.config.commands.merge import RenameSettings
from qlora_dist.config.model import ModelSettings
from qlora_dist.errors import InputError
from qlora_dist.export.destination import appearing_whole, refuse_occupied
from qlora_dist.model.adapters.lora import for_decoder_of
from qlora_dist.model.skeleton import build_skeleton
from qlora_dist.model.source import open_model
from qlora_dist.model.towers import towers_of
from qlora_dist.model.weights.save import save_tokenizer

logger = logging.getLogger(__name__)


def run_rename(settings: RenameSettings) -> None:
    """It needs the base's config and tokenizer, and none of its weights."""
    target = Path(settings.output_dir).expanduser().resolve()
    refuse_occupied(target)
    adapter = open_adapter(Path(settings.adapter))
    located = adapter.base_settings(settings.base_model, settings.revision)
    source = open_model(ModelSettings(**located, trust_remote_code=settings.trust_remote_code))
    published = build_skeleton(source.config, torch.float32, settings.trust_remote_code)
    model = build_skeleton(adapter.model_config(source, published), torch.float32, settings.trust_remote_code)
    if adapter.changes_towers(model):
        raise InputError(
            f"{adapter.folder} adapts a tower, so it was made on {type(model).__name__} already.",
            "Use it as it is.",
        )
    adapter.tensors_for(adapter.attach(copy.deepcopy(model)))  # It refuses an adapter of another model.
    tensors = {name: it for name, it in adapter.named_for(model).items() if not towers_of(model).hold(name)}
    config = dataclasses.replace(
        adapter.config, base_model_name_or_path=located["base_model"], revision=located["revision"]
    )
    tokenizer = adapter.tokenizer(source)
    with appearing_whole(target, sum(tensor.nbytes for tensor in tensors.values())) as folder:
        (folder / ADAPTER_FILE).write_bytes(tensor_bytes(tensors))
        (folder / "adapter_config.json").write_bytes(
            adapter_config_bytes(for_decoder_of(config, model), model)
        )
        save_tokenizer(folder, tokenizer, tokenizer.chat_template)
        if adapter.record:
            shutil.copyfile(adapter.folder / RECORD_FILE, folder / RECORD_FILE)
        (folder / LIST_FILE).write_bytes(list_bytes(folder))
    renamed = len(tensors.keys() - adapter.tensors.keys())
    logger.info(
        f"Wrote {target} for {type(model).__name__}: {renamed} of {len(tensors)} tensors have a new name."
    )
