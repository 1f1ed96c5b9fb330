"""Saves an engine: its model for other programs, and its state for a later loop. All ranks call each function."""

import json
from pathlib import Path

from qlora_dist.checkpoint.folder import lock_run_folder
from qlora_dist.checkpoint.format import (
    ADAPTER_CONFIG_FILE,
    MANIFEST_FILE,
    RUN_RECORD_FILE,
    RunRecord,
    read_manifest,
    read_run_record,
)
from qlora_dist.checkpoint.resume import find_whole_state
from qlora_dist.checkpoint.write import (
    publish_final_model,
    save_state,
    serialize_adapter_config,
    write_adapter,
    write_full_model,
)
from qlora_dist.data.framing import chat_templates_to_save
from qlora_dist.data.render.prompt_format import PromptFormat
from qlora_dist.engine.core import EngineCore
from qlora_dist.engine.plan import EnginePlan
from qlora_dist.errors import InputError
from qlora_dist.models.save import copy_auxiliary_files, save_configs, save_tokenizer
from qlora_dist.runtime.files import json_bytes, write_durably

# What a record has for its data, if no run made it.
_NO_DATA = "engine"
_LOOP_FILE = "engine.json"
# With other values, the tensors of a saved state would mean something else.
_FLAGS_OF_A_STATE = ("quantization", "lora_alpha", "use_rslora", "optim")


def write_model_files(engine: EngineCore, target: Path | None, prompt_format: PromptFormat) -> None:
    """Writes the adapter or the whole model, with its tokenizer. A rank with no `target` only helps to gather."""
    plan, meta_model, source = engine.plan, engine.plan.meta_model, engine.plan.source
    if meta_model.lora_config:
        write_adapter(target, engine.strategy, engine.trainable, meta_model)
    else:
        write_full_model(target, engine.strategy, engine.trainable, meta_model, plan.reader)
    if target is None:
        return
    template = chat_templates_to_save(prompt_format, source.tokenizer)
    if not meta_model.lora_config:
        save_configs(
            target, meta_model.bare, source, prompt_format.stop_token_ids, source.tokenizer.pad_token_id
        )
    save_tokenizer(target, source.tokenizer, template)
    for name, content in plan.images.processor.files.items() if plan.images else ():
        write_durably(target / name, content)
    if not meta_model.lora_config:
        copy_auxiliary_files(target, source, source.tokenizer, template)


def save_model(engine: EngineCore, folder: str, prompt_format: PromptFormat) -> None:
    """Writes the model into `folder`, in place of one that an engine saved there before."""
    if any(engine.ranks.gather(_holds_other_model(Path(folder)))):
        raise InputError(
            f"{folder} is a file, or holds a run or a model that no Engine saved.", "Give another folder."
        )
    engine.verify_weights()
    record = _make_record(engine.plan, prompt_format)

    def write(target: Path | None) -> None:
        write_model_files(engine, target, prompt_format)
        if target:
            write_durably(target / RUN_RECORD_FILE, record.to_bytes())

    with lock_run_folder(folder, engine.ranks) as locked:
        publish_final_model(locked, write, replaces_own=True)
        engine.ranks.barrier()


def save_engine_state(engine: EngineCore, folder: str, prompt_format: PromptFormat, samplings: int) -> None:
    """Writes the trained weights, the optimizer's state and the step, in the format of a checkpoint.

    `samplings` counts the calls of `sample` since the last step, from which the next one is seeded.
    """
    meta_model = engine.plan.meta_model
    engine.verify_weights()
    files = {RUN_RECORD_FILE: _make_record(engine.plan, prompt_format).to_bytes()}
    files[_LOOP_FILE] = json_bytes({"samplings": samplings})
    if meta_model.lora_config:
        files[ADAPTER_CONFIG_FILE] = serialize_adapter_config(meta_model.lora_config, meta_model.bare)
    save_state(
        Path(folder),
        engine.strategy,
        engine.trainable,
        engine.state,
        files,
        is_adapter=bool(meta_model.lora_config),
    )


def load_engine_state(engine: EngineCore, folder: str) -> int:
    """Restores a saved state or a run's checkpoint, and returns its `samplings`. A waiting gradient is dropped."""
    found = find_whole_state(Path(folder), engine.ranks)
    if stored := read_run_record(found):
        _check_same_model(stored, engine.plan, folder)
    fix = "Load it into the model and the adapter settings that it was saved from."
    if engine.backward_calls:
        engine.zero_grad()
    engine.restore(found, read_manifest(found).progress, fix)
    return json.loads(path.read_bytes())["samplings"] if (path := found / _LOOP_FILE).exists() else 0


def _make_record(plan: EnginePlan, prompt_format: PromptFormat) -> RunRecord:
    """Tells later commands how the base was quantised, and how prompts are formatted."""
    return RunRecord(
        settings=plan.settings.fixed_on_resume(),
        base_model=plan.settings.model.base_model,
        model_fingerprint=plan.base_fingerprint,
        data_fingerprint=_NO_DATA,
        eval_fingerprint=None,
        start_date=prompt_format.date,
        prompt_format=prompt_format.to_json(),
    )


def _holds_other_model(folder: Path) -> bool:
    if (folder / MANIFEST_FILE).exists() or folder.is_file():
        return True
    record = read_run_record(folder)
    if record:
        return record.data_fingerprint != _NO_DATA
    return any((folder / name).exists() for name in ("config.json", ADAPTER_CONFIG_FILE))


def _check_same_model(stored: RunRecord, plan: EnginePlan, folder: str) -> None:
    if stored.model_fingerprint != plan.base_fingerprint:
        raise InputError(
            f"{folder} was trained on other base weights, {stored.base_model}.", "Give Engine that model."
        )
    own = plan.settings.to_flat()
    for name in _FLAGS_OF_A_STATE:
        if stored.settings[name] != own[name]:
            raise InputError(
                f"{folder} has {name}={stored.settings[name]!r}, and this engine {own[name]!r}.",
                "Give Engine the same value.",
            )
