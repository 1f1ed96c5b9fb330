"""What a finished run leaves: one whole adapter that plain peft loads, or the whole model."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from torch import nn

from qlora_dist.checkpoint.folder import RunFolder, partial_folder
from qlora_dist.checkpoint.stored import ADAPTER_FILE
from qlora_dist.checkpoint.write import adapter_config_bytes, tensor_bytes
from qlora_dist.checkpoint.written import LIST_FILE, list_bytes
from qlora_dist.model.blueprint import Blueprint
from qlora_dist.model.weights.reader import WeightReader
from qlora_dist.model.weights.save import WeightWriter, stored_names_by_block
from qlora_dist.parallel.strategy import Strategy
from qlora_dist.runtime.files import replace_durably, write_atomically, write_durably


def publish(folder: RunFolder, write: Callable[[Path | None], None]) -> None:
    """All ranks call `write`; the writers with a hidden folder, whose files appear once all are whole."""
    if not folder.is_writer:
        write(None)
        return
    with partial_folder(folder.path / "final") as partial:
        write(partial)
        paths = sorted(partial.iterdir())
        taken = [folder.path / path.name for path in paths if os.path.lexists(folder.path / path.name)]
        folder.move_aside(taken, "replaced")
        write_atomically(folder.path / LIST_FILE, list_bytes(partial, folder.ranks.watchdog.tick))
        for path in paths:
            replace_durably(path, folder.path / path.name)
        partial.rmdir()


def write_adapter(
    target: Path | None, strategy: Strategy, trainable: Mapping[str, nn.Parameter], blueprint: Blueprint
) -> None:
    """Gathers the trainable tensors alone, never the frozen base."""
    assert blueprint.lora_config
    tensors = {}
    for name, tensor in trainable.items():
        whole = strategy.gather(tensor)
        if target is not None:
            tensors[name] = whole.to("cpu", copy=True)
    if target is not None:
        write_durably(target / ADAPTER_FILE, tensor_bytes(tensors))
        write_durably(
            target / "adapter_config.json", adapter_config_bytes(blueprint.lora_config, blueprint.bare)
        )


def write_whole_model(
    target: Path | None,
    strategy: Strategy,
    trainable: Mapping[str, nn.Parameter],
    blueprint: Blueprint,
    reader: WeightReader,
) -> None:
    """In the compute type, which is the model that was evaluated. A rank holds one file's worth at a time."""
    writer = None if target is None else WeightWriter(target, blueprint.bare, reader)
    untrained = blueprint.bare.state_dict()
    for names in stored_names_by_block(blueprint.bare):
        strategy.ranks.watchdog.tick()
        block = {}
        for name in names:
            if name in trainable:
                whole = blueprint.exported(name, strategy.gather(trainable[name]))
                dtype = blueprint.storage.dtype(name, trainable=False, stored=whole.dtype)
                block[name] = whole.to("cpu", dtype, copy=True) if writer else whole
            elif writer:
                block[name] = (
                    reader.whole(name).to(reader.dtype(name), copy=True)
                    if name in reader
                    else untrained[name]
                )
        if writer:
            writer.add(block)
    if writer:
        writer.close()
