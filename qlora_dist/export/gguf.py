"""`export`: writes a GGUF file and an Ollama Modelfile."""

import contextlib
import dataclasses
import datetime
import functools
import gc
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
import yaml

from qlora_dist.checkpoint.folder import model_files
from qlora_dist.config.commands import ExportSettings
from qlora_dist.config.data import DatasetSources, DataSettings, parse_dataset_specs
from qlora_dist.data.framing import (
    format_to_chat_template,
    jinja_literal,
    source_formats,
    template_with_defaults,
)
from qlora_dist.data.generated_rows import read_formatted_prompts
from qlora_dist.data.parse.values import BadRow
from qlora_dist.data.read.sources import is_local_source
from qlora_dist.data.render.prompt_format import Prompt, PromptRenderer
from qlora_dist.data.render.template import ChatTemplate, probe_text
from qlora_dist.data.render.tokens import SpanTokenizer
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.inference import trained_prompt_format
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import InferenceModel, open_inference_model
from qlora_dist.errors import InputError
from qlora_dist.export.llama_cpp import (
    CHECK_MAX_NEW_TOKENS,
    UNQUANTIZED_GGUF_TYPES,
    ExportCheckPrompt,
    LlamaCppTools,
    check_gguf_file,
    generate_expected_outputs,
    report_gguf_check,
    start_llama_server,
)
from qlora_dist.export.merge import atomic_output_dir, merge_adapter, require_empty_output_dir
from qlora_dist.remote.inputs import locate_adapter
from qlora_dist.runtime.device import claim_device, without_cudnn_attention
from qlora_dist.runtime.files import json_bytes

logger = logging.getLogger(__name__)

MODELFILE = "Modelfile"
_OLLAMA_DEFAULT_CONTEXT = 4096
_ANY_PROBE = re.compile(probe_text("[a-z]+"))

RenderPrompt = Callable[[list[dict[str, str]]], str]
"""From messages to the prompt, without a BOS that the server adds by itself."""

_OllamaRenderer = Callable[[str, bool], tuple[str, str]]
"""From the system prompt and whether to think, to what Ollama writes before and after a first user message."""

EXPORT_FILE = "export.json"
_AUTO_GGUF_TYPES = ("q8_0", "f16", "f32")

# llama-server sets these for every request, so a default would never hold.
_SET_BY_THE_SERVER = ("enable_thinking", "thinking")

_CHECK_PROMPT_COUNT = 8
_ROWS_READ = 64
_FALLBACK_PROMPTS = (
    "What can you help me with?",
    "Name three rivers.",
    "What is 12 x 7?",
    "My order hasn't arrived.",
)


@dataclass(frozen=True)
class ServedTemplate:
    """The run's prompt format as one chat template, since a server knows nothing of the run's flags."""

    jinja: str
    is_chat: bool
    """Otherwise it puts the user's text in the run's format."""
    takes_whole_prompts: bool = False
    """The run's format has several fields, so a client must fill it in and send the text."""


def run_export(settings: ExportSettings, tools: LlamaCppTools) -> None:
    """Merge, convert, check the GGUF file in llama-server, and only then publish it."""
    target = Path(settings.output_dir).expanduser().resolve()
    require_empty_output_dir(target)
    given = locate_adapter(settings.adapter)
    subject = _open_model_to_export(given, settings)
    formatter = _export_prompt_renderer(subject)
    stops = formatter.format.stop_token_ids
    template = build_served_template(formatter)
    if template.takes_whole_prompts:
        logger.warning(
            "The run's format has several fields. The file's template adds nothing, so send whole prompts."
        )
    trials = choose_check_prompts(settings.dataset, given, formatter, template)
    for_ollama = _modelfile_for_run(template, formatter, subject)

    ranks = dataclasses.replace(Ranks.alone(), device=claim_device(0, 1))
    with without_cudnn_attention():
        generate_expected_outputs(
            ModelPlanner.for_inference(subject, ranks, subject.quantization, "auto"), trials, stops
        )
    gc.collect()
    torch.cuda.empty_cache()  # llama-server may want the same GPU.

    context = max(len(it.prompt) for it in trials) + 2 * CHECK_MAX_NEW_TOKENS
    kinds = _AUTO_GGUF_TYPES if settings.gguf_type == "auto" else (settings.gguf_type,)
    with atomic_output_dir(target, 0) as folder:
        for kind in kinds:
            name = f"model-{kind}.gguf"
            _stage_model_for_converter(folder / "merged", given, subject, settings, kind)
            _set_template_and_stop(folder / "merged", template, formatter)
            tools.convert_to_gguf(folder / "merged", folder / name, kind)
            logger.info("Asking llama-server the same prompts.")
            with start_llama_server(tools.server, folder / name, context) as server:
                findings = check_gguf_file(server, trials, formatter.vocabulary, stops)
            if kind == kinds[-1] or not findings.loses_fine_tune:
                break
            logger.info(f"As {kind}, much of the fine-tune would be lost, so a finer type is tried.")
            (folder / name).unlink()
        report_gguf_check(findings, kind)
        if for_ollama:
            (folder / MODELFILE).write_bytes(f"FROM ./{name}\n".encode() + for_ollama)
        (folder / EXPORT_FILE).write_bytes(json_bytes({"gguf_type": kind, **vars(findings)}))
    also = f", and {MODELFILE}, for `ollama create NAME -f`" if for_ollama else ""
    logger.info(f"Wrote {target / name}, for `llama-server --jinja -m`{also}.")


def _open_model_to_export(folder: Path, settings: ExportSettings) -> InferenceModel:
    is_whole = (folder / "config.json").is_file() and not (folder / "adapter_config.json").exists()
    adapter, base = (None, str(folder)) if is_whole else (str(folder), settings.base_model)
    subject = open_inference_model(adapter, base, settings.revision, settings.trust_remote_code)
    subject.refuse_reward_model("export")
    if subject.adapter and any(folder.glob("*processor_config.json")):
        raise InputError(
            f"{folder} was trained on images, and export writes only a text model.",
            "Serve the folder that `qlora-dist merge` writes.",
        )
    return subject


def _export_prompt_renderer(subject: InferenceModel) -> PromptRenderer:
    """Return the renderer of the run's first source. A template that prints the date gets today's, as if served."""
    tokenizer = subject.tokenizer()
    run = trained_prompt_format(subject.record, tokenizer)
    first = dataclasses.replace(source_formats(run)[0], date=datetime.date.today().isoformat())
    return PromptRenderer(first, SpanTokenizer(tokenizer))


def _stage_model_for_converter(
    folder: Path, given: Path, subject: InferenceModel, settings: ExportSettings, kind: str
) -> None:
    """Fill `folder` with a full model: the merged adapter, or links to the given model's files."""
    if subject.adapter:
        located = {name: getattr(settings, name) for name in ("base_model", "revision", "trust_remote_code")}
        merge_adapter(given, folder, **located, dtype=UNQUANTIZED_GGUF_TYPES.get(kind, "auto"))
        return
    folder.mkdir()
    for path in model_files(given):
        if path.parent == given:
            (folder / path.name).symlink_to(path.absolute())


def _set_template_and_stop(folder: Path, template: ServedTemplate, formatter: PromptRenderer) -> None:
    """Put the chat template and the one end token that the converter takes into the files that it reads."""
    [stop] = formatter.format.stop_token_ids[:1]
    changes: dict[str, dict[str, object]] = {
        "tokenizer_config.json": {
            "eos_token": formatter.vocabulary.ids_to_tokens([stop])[0],
            "chat_template": template.jinja,
        },
        "config.json": {"eos_token_id": stop},
    }
    is_phi3 = json.loads((folder / "config.json").read_bytes())["model_type"] == "phi3"
    if is_phi3 and not (folder / "tokenizer.model").exists():
        # The converter knows Phi-4's BPE only by this class, which transformers doesn't keep when it saves.
        changes["tokenizer_config.json"]["tokenizer_class"] = "GPT2Tokenizer"
    for name, changed in changes.items():
        content = json.loads((folder / name).read_bytes()) | changed
        (folder / name).unlink()  # It may be a link to the user's file.
        (folder / name).write_bytes(json_bytes(content))
    for name in ("chat_template.jinja", "chat_template.json", "special_tokens_map.json"):
        (folder / name).unlink(missing_ok=True)


def build_served_template(formatter: PromptRenderer) -> ServedTemplate:
    run = formatter.format
    styles = [entry["style"] for entry in run.trained]
    if run.chat_template and styles[:1] in ([], ["chat"]):
        return ServedTemplate(_template_with_run_settings(formatter), is_chat=True)
    if styles and run.trained[0]["answer"] and (jinja := format_to_chat_template(formatter)):
        return ServedTemplate(jinja, is_chat=False)
    try:
        before, after = formatter.prompt_text(probe_text("user")).text.split(probe_text("user"))
    except (BadRow, ValueError):
        return ServedTemplate("{{ messages[-1]['content'] }}", is_chat=False, takes_whole_prompts=True)
    return ServedTemplate(
        f"{{{{ {jinja_literal(before)} + messages[-1]['content'] + {jinja_literal(after)} }}}}", is_chat=False
    )


def _template_with_run_settings(formatter: PromptRenderer) -> str:
    run = formatter.format
    template = run.chat_template.get("default") if isinstance(run.chat_template, dict) else run.chat_template
    if not template:
        raise InputError(
            "The model has several chat templates, and no default one.", "Train with --chat_template."
        )
    # The file's end token becomes the one that ends a turn, which may not be what the template means by it.
    fixed = {"eos_token": formatter.vocabulary.eos} if "eos_token" in template else {}
    fixed |= {name: value for name, value in run.variables.items() if name in _SET_BY_THE_SERVER}
    return template_with_defaults(template, formatter, fixed)


def choose_check_prompts(
    dataset: DatasetSources | None, folder: Path, formatter: PromptRenderer, template: ServedTemplate
) -> list[ExportCheckPrompt]:
    """Choose the shortest of the first rows. Those with tools are left out: each server renders them its own way."""
    prompts: list[Prompt] = []
    if dataset is not None:
        prompts = _read_first_prompts(DataSettings(dataset=dataset), formatter)
    elif own := _run_data_settings(folder):
        with contextlib.suppress(InputError):
            prompts = _read_first_prompts(own, formatter)
    trials = list(_render_check_prompts(prompts, formatter, template))
    if not trials:
        logger.warning(
            "No rows like the run's are at hand, so the check uses general prompts, on which the fine-tune may not"
            " show.\nFix: Give some as --dataset."
        )
        trials = list(_render_check_prompts(_FALLBACK_PROMPTS, formatter, template))
    if not trials:
        raise InputError("The run's format needs rows to fill it.", "Give some as --dataset.")
    return sorted({it.text: it for it in trials}.values(), key=lambda it: len(it.prompt))[
        :_CHECK_PROMPT_COUNT
    ]


def _run_data_settings(folder: Path) -> DataSettings | None:
    """Find the run's local data in its run_config.yaml. A checkpoint and best/ lie inside their run's folder."""
    for path in (it / "run_config.yaml" for it in (folder, folder.absolute().parent)):
        with contextlib.suppress(OSError, InputError, yaml.YAMLError, KeyError):
            stored = yaml.safe_load(path.read_bytes())
            sources = stored["eval_dataset"] or stored["dataset"]
            if all(map(is_local_source, parse_dataset_specs(sources, "dataset"))):
                return DataSettings(dataset=sources, encoding=stored["encoding"])
    return None


def _read_first_prompts(settings: DataSettings, formatter: PromptRenderer) -> list[Prompt]:
    return [it.prompt for _, it in islice(read_formatted_prompts(settings, [formatter.format]), _ROWS_READ)]


def _render_check_prompts(
    prompts: Sequence[Prompt], formatter: PromptRenderer, template: ServedTemplate
) -> Iterator[ExportCheckPrompt]:
    for prompt in prompts:
        with contextlib.suppress(BadRow):
            if (messages := formatter.as_client_messages(prompt, is_chat=template.is_chat)) is None:
                continue
            if not template.takes_whole_prompts:
                prompt = messages if template.is_chat else messages[-1]["content"]
            marked = formatter.prompt_text(prompt)
            if template.takes_whole_prompts:
                messages = [{"role": "user", "content": marked.text}]
            # Training takes a special token that a row spells out for text, and a server doesn't.
            if not formatter.vocabulary.has_escaped_tokens(marked.text):
                yield ExportCheckPrompt(
                    messages,
                    marked.text,
                    formatter.vocabulary.encode([marked._replace(cuts=[])]).ids.tolist(),
                )


def _modelfile_for_run(
    template: ServedTemplate, formatter: PromptRenderer, subject: InferenceModel
) -> bytes | None:
    vocabulary = formatter.vocabulary
    jinja = ChatTemplate(template.jinja, vocabulary.named_tokens, {})

    def render(messages: list[dict[str, str]]) -> str:
        text = jinja.render(messages, as_prompt=True)
        return text.removeprefix(vocabulary.bos) if vocabulary.adds_bos else text

    stops = [it for it in vocabulary.ids_to_tokens(formatter.format.stop_token_ids) if it]
    max_length = subject.record.settings["max_length"] if subject.record else 0
    system_prompt = formatter.format.opening_system if template.is_chat else None
    model_type = subject.source.config.get_text_config().model_type
    return build_ollama_modelfile(model_type, render, system_prompt, stops, max_length)


def _render_gemma4(system: str, thinks: bool, *, is_large: bool) -> tuple[str, str]:
    opening = "<|think|>\n" * thinks + system.strip()
    before = f"<|turn>system\n{opening}<turn|>\n" if opening else ""
    no_thought = "<|channel>thought\n<channel|>" if is_large and not thinks else ""
    return f"<bos>{before}<|turn>user\n", f"<turn|>\n<|turn>model\n{no_thought}"


def _render_laguna(system: str, thinks: bool) -> tuple[str, str]:
    system = system.rstrip() or (
        "You are a helpful, conversationally-fluent assistant made by Poolside."
        " You are here to be helpful to users through natural language conversations."
    )
    thought = "<think>" if thinks else "</think>"
    return f"\u3008|EOS|\u3009<system>\n\n{system}\n</system>\n<user>\n", f"\n</user>\n<assistant>\n{thought}"


def _render_nemotron(system: str, thinks: bool) -> tuple[str, str]:
    thought = "<think>\n" if thinks else "<think></think>"
    return (
        f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n",
        f"<|im_end|>\n<|im_start|>assistant\n{thought}",
    )


# `ollama create` gives these architectures a renderer in Go, and a Modelfile can only name another one.
_OLLAMA_RENDERERS: dict[str, dict[str, _OllamaRenderer]] = {
    "gemma4": {
        "gemma4-small": functools.partial(_render_gemma4, is_large=False),
        "gemma4-large": functools.partial(_render_gemma4, is_large=True),
    },
    "laguna": {"laguna": _render_laguna},
    "nemotron_h": {"nemotron-3-nano": _render_nemotron},
}
_ANY_BOS = re.compile(r"^(<bos>|\u3008\|EOS\|\u3009)")


def build_ollama_modelfile(
    model_type: str,
    render: RenderPrompt,
    system_prompt: str | None,
    stops: Sequence[str],
    max_length: int,
) -> bytes | None:
    """Return a Modelfile's lines after `FROM`. None, with a warning, if Ollama can't prompt as the run did."""
    # The format has no escapes. The template falls back on the run's system prompt in any case.
    if system_prompt and ('"""' in system_prompt or system_prompt.endswith('"')):
        system_prompt = None
    renderers = next((it for start, it in _OLLAMA_RENDERERS.items() if model_type.startswith(start)), None)
    if renderers is None:
        prompting = f'TEMPLATE """{_go_template(render)}"""'
    elif name := _choose_ollama_renderer(renderers, render, system_prompt):
        prompting = f"RENDERER {name}"
    else:
        logger.warning(
            f"There will be no {MODELFILE}. For a {model_type} model Ollama ignores every template and writes the"
            " stock prompt, which is not the one that this model was trained on.\nFix: Serve the file with"
            " llama-server, or train in the stock chat template."
        )
        return None
    lines = [prompting]
    lines += [f'SYSTEM """{system_prompt}"""'] if system_prompt else []
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if not {'"', "\n"} & set(stop)]
    # Ollama's defaults would punish repeated tokens, and drop the start of a long prompt.
    lines.append("PARAMETER repeat_penalty 1")
    lines += [f"PARAMETER num_ctx {max_length}"] if max_length > _OLLAMA_DEFAULT_CONTEXT else []
    return "".join(f"{line}\n" for line in lines).encode()


def _choose_ollama_renderer(
    renderers: dict[str, _OllamaRenderer], render: RenderPrompt, system_prompt: str | None
) -> str | None:
    """Choose the renderer that writes a first turn as the run did. Ollama thinks unless a request says otherwise."""
    for thinks, (name, own) in itertools.product((True, False), renderers.items()):
        before, after = own(system_prompt or "", thinks)
        # The run's text has its BOS only if the tokenizer adds none.
        if _text_around_messages(render, "user") in ([before, after], [_ANY_BOS.sub("", before), after]):
            if not thinks:
                logger.warning(
                    'The model was trained without thinking, which Ollama turns on. Send "think": false, or use'
                    " `ollama run --think=false`."
                )
            return name
    return None


def _go_template(render: RenderPrompt) -> str:
    """Build Ollama's Go template from what the Jinja template writes around each kind of message."""
    head, ask = _text_around_messages(render, "user")
    with_system = _text_around_messages(render, "system", "user")
    dialogue = _text_around_messages(render, "user", "assistant", "user")
    opening = _go_string(head)
    if len(with_system) == 3:
        own = f"{_go_string(with_system[0])}{{{{ .System }}}}{_go_string(with_system[1])}"
        opening = f"{{{{ if .System }}}}{own}{{{{ else }}}}{opening}{{{{ end }}}}"
    is_last = "eq (len (slice $.Messages $i)) 1"
    if len(dialogue) != 4:
        turns = f"{{{{ if {is_last} }}}}{{{{ .Content }}}}{_go_string(ask)}{{{{ end }}}}"
    else:
        _, answer_opening, between, _ = dialogue
        longer = _text_around_messages(render, *2 * ("user", "assistant"), "user")
        if longer != [head, *2 * (answer_opening, between), ask]:
            logger.warning(
                "The chat template frames turns by their place, so Ollama gets only a first turn exactly."
            )
        turns = (
            f'{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}'
            f"{{{{ if {is_last} }}}}{_go_string(ask)}{{{{ else }}}}{_go_string(answer_opening)}{{{{ end }}}}"
            f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{_go_string(between)}{{{{ end }}}}'
        )
    return f"{opening}{{{{ range $i, $_ := .Messages }}}}{turns}{{{{ end }}}}"


def _text_around_messages(render: RenderPrompt, *roles: str) -> list[str]:
    """Return what the template writes before, between and after these messages. Nothing if it refuses them."""
    try:
        return _ANY_PROBE.split(render([{"role": role, "content": probe_text(role)} for role in roles]))
    except BadRow:
        return []


def _go_string(text: str) -> str:
    """Quote `text` for a Go template, so that braces and quotes in it stay text."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""
