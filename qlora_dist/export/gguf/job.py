"""An export from start to end: decide, merge, convert, check, publish."""

import dataclasses
import datetime
import gc
import json
import logging
from pathlib import Path

import torch

from qlora_dist.checkpoint.written import model_files
from qlora_dist.config.commands.export import ExportSettings
from qlora_dist.data.render.chat.template import ChatTemplate
from qlora_dist.data.render.prompt_format import Formatter, PromptFormat
from qlora_dist.data.render.vocabulary import Vocabulary
from qlora_dist.data.source_formats import source_formats
from qlora_dist.errors import InputError
from qlora_dist.export.destination import appearing_whole, refuse_occupied
from qlora_dist.export.gguf.check import check_file, judge
from qlora_dist.export.gguf.modelfile import MODELFILE, modelfile
from qlora_dist.export.gguf.server import serving
from qlora_dist.export.gguf.template import ServedTemplate, served_template
from qlora_dist.export.gguf.tools import UNQUANTIZED, LlamaCpp
from qlora_dist.export.gguf.trials import MOST_NEW_TOKENS, ask_trained_model, choose_trials
from qlora_dist.export.merge import merge_adapter
from qlora_dist.model.source import open_model
from qlora_dist.runtime.device import claim_device
from qlora_dist.runtime.files import json_bytes
from qlora_dist.runtime.ranks import Ranks
from qlora_dist.runtime.start.cards import without_cudnn_attention
from qlora_dist.step.design import ModelDesigner
from qlora_dist.step.subject import Subject, open_subject

logger = logging.getLogger(__name__)

EXPORT_FILE = "export.json"
_AUTOMATIC_TYPES = ("q8_0", "f16", "f32")


def run_export(settings: ExportSettings, tools: LlamaCpp) -> None:
    target = Path(settings.output_dir).expanduser().resolve()
    refuse_occupied(target)
    given = Path(settings.adapter).expanduser()
    subject = _open(given, settings)
    formatter = _formatter(subject)
    stops = formatter.format.stop_token_ids
    template = served_template(formatter)
    if template.takes_whole_prompts:
        logger.warning(
            "The run's format has several fields. The file's template adds nothing, so send whole prompts."
        )
    trials = choose_trials(settings.dataset, given, formatter, template)
    for_ollama = _modelfile(template, formatter, subject)

    ranks = dataclasses.replace(Ranks.alone(), device=claim_device(0, 1))
    own = subject.model_settings(subject.quantization, "auto", True, ranks.device)
    with without_cudnn_attention():
        ask_trained_model(ModelDesigner(open_model(own), ranks, subject.adapter), trials, stops)
    gc.collect()
    torch.cuda.empty_cache()  # llama-server may want the same GPU.

    context = max(len(it.prompt) for it in trials) + 2 * MOST_NEW_TOKENS
    kinds = _AUTOMATIC_TYPES if settings.gguf_type == "auto" else (settings.gguf_type,)
    with appearing_whole(target, 0) as folder:
        for kind in kinds:
            name = f"model-{kind}.gguf"
            _gather_model(folder / "merged", given, subject, settings, kind)
            _set_template_and_stop(folder / "merged", template, formatter)
            tools.write(folder / "merged", folder / name, kind)
            logger.info("Asking llama-server the same prompts.")
            with serving(tools.server, folder / name, context) as server:
                findings = check_file(server, trials, formatter.vocabulary, stops)
            if kind == kinds[-1] or not findings.loses_fine_tune:
                break
            logger.info(f"As {kind}, much of the fine-tune would be lost, so a finer type is tried.")
            (folder / name).unlink()
        judge(findings, kind)
        if for_ollama:
            (folder / MODELFILE).write_bytes(f"FROM ./{name}\n".encode() + for_ollama)
        (folder / EXPORT_FILE).write_bytes(json_bytes({"gguf_type": kind, **vars(findings)}))
    also = f", and {MODELFILE}, for `ollama create NAME -f`" if for_ollama else ""
    logger.info(f"Wrote {target / name}, for `llama-server --jinja -m`{also}.")


def _open(folder: Path, settings: ExportSettings) -> Subject:
    is_whole = (folder / "config.json").is_file() and not (folder / "adapter_config.json").exists()
    adapter, base = (None, str(folder)) if is_whole else (str(folder), settings.base_model)
    subject = open_subject(adapter, base, settings.revision, settings.trust_remote_code)
    if subject.adapter and any(folder.glob("*processor_config.json")):
        raise InputError(
            f"{folder} was trained on pictures, and export writes only a text model.",
            "Serve the folder that `qlora-dist merge` writes.",
        )
    return subject


def _formatter(subject: Subject) -> Formatter:
    """That of the run's first source. A template that prints the date gets today's, as a server gives it."""
    tokenizer = subject.tokenizer()
    run = (
        PromptFormat.from_json(subject.record.prompt_format)
        if subject.record
        else PromptFormat.default(tokenizer)
    )
    first = dataclasses.replace(source_formats(run)[0], date=datetime.date.today().isoformat())
    return Formatter(first, Vocabulary(tokenizer))


def _gather_model(folder: Path, given: Path, subject: Subject, settings: ExportSettings, kind: str) -> None:
    if subject.adapter:
        located = {name: getattr(settings, name) for name in ("base_model", "revision", "trust_remote_code")}
        merge_adapter(given, folder, **located, dtype=UNQUANTIZED.get(kind, "auto"))
        return
    folder.mkdir()
    for path in model_files(given):
        if path.parent == given:
            (folder / path.name).symlink_to(path.absolute())


def _set_template_and_stop(folder: Path, template: ServedTemplate, formatter: Formatter) -> None:
    """The converter takes one end token, from these files."""
    [stop] = formatter.format.stop_token_ids[:1]
    changes: dict[str, dict[str, object]] = {
        "tokenizer_config.json": {
            "eos_token": formatter.vocabulary.spellings([stop])[0],
            "chat_template": template.jinja,
        },
        "config.json": {"eos_token_id": stop},
    }
    for name, changed in changes.items():
        content = json.loads((folder / name).read_bytes()) | changed
        (folder / name).unlink()  # It may be a link to the user's file.
        (folder / name).write_bytes(json_bytes(content))
    for name in ("chat_template.jinja", "chat_template.json", "special_tokens_map.json"):
        (folder / name).unlink(missing_ok=True)


def _modelfile(template: ServedTemplate, formatter: Formatter, subject: Subject) -> bytes | None:
    vocabulary = formatter.vocabulary
    jinja = ChatTemplate(template.jinja, vocabulary.named_tokens, {})

    def render(messages: list[dict[str, str]]) -> str:
        text = jinja.render(messages, as_prompt=True)
        return text.removeprefix(vocabulary.bos) if vocabulary.adds_bos else text

    stops = [it for it in vocabulary.spellings(formatter.format.stop_token_ids) if it]
    max_length = subject.record.settings["max_length"] if subject.record else 0
    system_prompt = formatter.format.opening_system_prompt if template.is_chat else None
    model_type = subject.source.config.get_text_config().model_type
    return modelfile(model_type, render, system_prompt, stops, max_length)
