"""Runs llama.cpp's converter, quantiser and server, and checks a GGUF file against the trained model."""

import contextlib
import http.client
import importlib.util
import json
import logging
import math
import os
import secrets
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from qlora_dist.config.commands import GGUF_TYPES
from qlora_dist.config.data import DatasetSources, DataSettings, parse_dataset_specs
from qlora_dist.config.parser import settings_from_keywords
from qlora_dist.data.framing import (
    format_to_chat_template,
    jinja_literal,
    read_formatted_prompts,
    template_with_defaults,
)
from qlora_dist.data.parse.values import BadRow
from qlora_dist.data.read.sources import is_local_source
from qlora_dist.data.render.prompt_format import Prompt, PromptRenderer
from qlora_dist.data.render.template import probe_text
from qlora_dist.data.render.tokens import RenderedText, SpanTokenizer
from qlora_dist.engine.loading import load_engine
from qlora_dist.engine.plan import ModelPlanner
from qlora_dist.errors import ExplainedError, InputError
from qlora_dist.losses.base import SFTObjective
from qlora_dist.memory.planner import DataLengths
from qlora_dist.memory.step_plan import plan_step

logger = logging.getLogger(__name__)

UNQUANTIZED_GGUF_TYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
"""The types that the converter writes by itself, each with the merge's."""
_LLAMA_CPP_PROGRAMS = ("convert_hf_to_gguf.py", "llama-quantize", "llama-server")
_INSTALL_LLAMA_CPP_FIX = (
    "Install it with `conda install -c conda-forge llama.cpp=8646`; later builds there lack the converter."
    " Or build a clone of github.com/ggml-org/llama.cpp, and give its folder as --llama_cpp."
)

_SERVER_TOP_LOG_PROBS = 20
_REQUEST_TIMEOUT_SECONDS = 3600
_GREEDY = {"temperature": 0, "repeat_penalty": 1}

# llama-server sets these for every request, so a default would never hold.
_SET_BY_THE_SERVER = ("enable_thinking", "thinking")

CHECK_MAX_NEW_TOKENS = 256
_CHECK_PROMPT_COUNT = 8
_ROWS_READ = 64
_COMPARED_TOKENS = 24
_FALLBACK_PROMPTS = (
    "What can you help me with?",
    "Name three rivers.",
    "What is 12 x 7?",
    "My order hasn't arrived.",
)

# Pre-tokenizers differ in how they cut numbers, contractions and runs of spaces.
_TOKENIZER_TEST_TEXT = "In 2024 we'd paid $1,234.56 (net)...  OK?\n\n    x += 100000; naïve café"
_MAX_FINE_TUNE_LOST = 0.25
_NEGLIGIBLE_VARIATION = 0.01
_MAX_ROUNDING_VARIATION = 0.25
_UPGRADE_LLAMA_CPP_FIX = "Use a newer llama.cpp, or serve the folder that `qlora-dist merge` writes."


class ExportFailed(ExplainedError):
    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"The export failed, so nothing was written: {cause}", fix)


@dataclass(frozen=True)
class LlamaCppTools:
    converter: Path
    quantizer: Path
    server: Path

    def write(self, model: Path, target: Path, kind: str) -> None:
        """Convert the folder `model`, which is removed to make room, and quantise it to `kind`."""
        dense = target if kind in UNQUANTIZED_GGUF_TYPES else model.with_suffix(".gguf")
        logger.info("Converting it with llama.cpp.")
        outtype = kind if kind in UNQUANTIZED_GGUF_TYPES else "auto"
        _run_llama_cpp_tool(
            "converter", [sys.executable, self.converter, model, "--outfile", dense, "--outtype", outtype]
        )
        shutil.rmtree(model)
        if dense != target:
            logger.info(f"Quantising it to {kind}.")
            _run_llama_cpp_tool("quantiser", [self.quantizer, dense, target, kind.upper()])
            dense.unlink()


def find_llama_cpp(folder: str | None) -> LlamaCppTools:
    """Under `folder`, as a clone, a release or conda lays it out; or else on PATH."""
    root = Path(folder or "").expanduser().absolute()
    places = [root, root / "bin", root / "build" / "bin"] if folder else list(map(Path, os.get_exec_path()))
    found = {
        name: next((it / name for it in places if (it / name).is_file()), None)
        for name in _LLAMA_CPP_PROGRAMS
    }
    if missing := [name for name, path in found.items() if path is None]:
        where = f"under {root}" if folder else "on PATH"
        raise InputError(
            f"export needs llama.cpp, and finds no {' or '.join(missing)} {where}.", _INSTALL_LLAMA_CPP_FIX
        )
    tools = LlamaCppTools(*(path.absolute() for path in found.values() if path))
    has_own_gguf = (tools.converter.resolve().parent / "gguf-py").is_dir()
    for package in ("sentencepiece", *(() if has_own_gguf else ("gguf",))):
        if importlib.util.find_spec(package) is None:
            raise InputError(
                f"llama.cpp's converter needs {package}, which isn't installed.",
                'Run `pip install "qlora-dist[gguf]"`.',
            )
    return tools


def last_lines(output: str) -> str:
    return "".join(f"\n  {line[:300]}" for line in output.strip().splitlines()[-4:])


def _run_llama_cpp_tool(name: str, words: Sequence[str | Path]) -> None:
    # For some models the converter would fetch and run code from the hub.
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    try:
        done = subprocess.run(
            words,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise ExportFailed(f"llama.cpp's {name} doesn't start: {error}", _INSTALL_LLAMA_CPP_FIX) from None
    logger.debug(done.stdout)
    if done.returncode:
        raise ExportFailed(
            f"llama.cpp's {name} ended with {done.returncode}:{last_lines(done.stdout)}",
            "If it doesn't know this model or its tokenizer, use a newer llama.cpp, or serve `qlora-dist merge`'s"
            " folder. Otherwise check that the disk has room for twice the model.",
        )


class LlamaServerError(Exception):
    pass


@dataclass(frozen=True)
class LlamaServerClient:
    port: int
    key: str

    def ask(self, path: str, body: dict[str, object] | None = None) -> Any:
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, _REQUEST_TIMEOUT_SECONDS)
        ) as link:
            content = None if body is None else json.dumps(body)
            link.request("POST" if body else "GET", path, content, {"Authorization": f"Bearer {self.key}"})
            response = link.getresponse()
            answer = json.loads(response.read().decode(errors="replace"))
        if response.status != 200:
            raise LlamaServerError(answer.get("error", {}).get("message", response.reason))
        return answer

    def template(self, messages: list[dict[str, str]]) -> str:
        return self.ask("/apply-template", {"messages": messages})["prompt"]

    def tokenize(self, text: str, *, as_prompt: bool) -> list[int]:
        return self.ask("/tokenize", {"content": text, "add_special": as_prompt})["tokens"]

    def answer(self, prompt: Sequence[int], most_tokens: int) -> tuple[list[int], bool]:
        """Its tokens, and whether it stopped by itself."""
        found = self.ask(
            "/completion", {"prompt": prompt, "n_predict": most_tokens, "return_tokens": True, **_GREEDY}
        )
        return found["tokens"], found["stop_type"] == "eos"

    def stops_at(self, prompt: Sequence[int], token: int) -> bool:
        forced = {"prompt": prompt, "n_predict": 2, "logit_bias": [[token, 1e4]], **_GREEDY}
        return self.ask("/completion", forced)["stop_type"] == "eos"

    def greedy(self, prompt: Sequence[int]) -> dict[int, float]:
        """The next token's probabilities. Empty where that token is half a character, for which it lists none."""
        found = self.ask(
            "/completion", {"prompt": prompt, "n_predict": 1, "n_probs": _SERVER_TOP_LOG_PROBS, **_GREEDY}
        )
        steps = found.get("completion_probabilities") or [{"top_logprobs": []}]
        return {it["id"]: math.exp(it["logprob"]) for it in steps[0]["top_logprobs"]}


@contextlib.contextmanager
def start_llama_server(program: Path, model: Path, context: int) -> Iterator[LlamaServerClient]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = LlamaServerClient(probe.getsockname()[1], secrets.token_hex())
    words = [
        str(program),
        "--model",
        str(model),
        "--jinja",
        "--host",
        "127.0.0.1",
        "--port",
        str(server.port),
    ]
    words += ["--ctx-size", str(context), "--parallel", "1", "--threads", str(_server_thread_count())]
    # The user's own settings for their server must not change what is checked.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            words, env=environment | {"LLAMA_API_KEY": server.key}, stdout=log, stderr=subprocess.STDOUT
        )
        try:
            while not _is_server_ready(server):
                if process.poll() is not None:
                    raise ConnectionError("it ended while loading")
                time.sleep(0.1)
            yield server
        except (OSError, http.client.HTTPException, LlamaServerError) as error:
            log.seek(0)
            raise ExportFailed(
                f"llama-server can't serve the file ({error}):{last_lines(log.read())}",
                "Use a newer llama.cpp, with a converter of the same release.",
            ) from None
        finally:
            process.kill()
            process.wait()


def _server_thread_count() -> int:
    """By itself it counts the machine's cores, and not those that this job may use."""
    return int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0)))


def _is_server_ready(server: LlamaServerClient) -> bool:
    try:
        server.ask("/health")
    except (ConnectionError, LlamaServerError):
        return False
    return True


@dataclass(frozen=True)
class ServedTemplate:
    jinja: str
    is_chat: bool
    """Otherwise it puts the user's text in the run's format."""
    takes_whole_prompts: bool = False
    """The run's format has several fields, so a client must fill it in and send the text."""


def served_template(formatter: PromptRenderer) -> ServedTemplate:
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


@dataclass
class ExportCheckPrompt:
    messages: list[dict[str, str]]
    """What a client sends."""
    text: str
    prompt: list[int]
    answer: list[int] = field(default_factory=list)
    """The trained model's, with its stop token if it reached one."""
    trained: list[Tensor] = field(default_factory=list)
    """Before each of the answer's first tokens, the probabilities [vocabulary]."""
    untrained: list[Tensor] = field(default_factory=list)
    """The same without the adapter."""


def choose_check_prompts(
    dataset: DatasetSources | None, folder: Path, formatter: PromptRenderer, template: ServedTemplate
) -> list[ExportCheckPrompt]:
    """The shortest of the first rows. Those with tools are left out, since each server has its own way with them."""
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
    """A checkpoint and best/ lie inside their run's folder."""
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


def generate_expected_outputs(
    model_planner: ModelPlanner, trials: list[ExportCheckPrompt], stops: Sequence[int]
) -> None:
    """Fill in the trials by the base as it was trained against, with the adapter unmerged."""
    meta_model = model_planner.draw()
    longest = max(len(it.prompt) for it in trials)
    alone = settings_from_keywords({"base_model": "-", "dataset": "-"}).settings
    step = plan_step(alone, meta_model, DataLengths(longest, longest, mean=1), model_planner.ranks)
    decoding = model_planner.choose_decoding(meta_model, step, stops, longest + CHECK_MAX_NEW_TOKENS)
    engine = load_engine(model_planner, meta_model, step, SFTObjective())
    prompts = [it.prompt for it in trials]

    def note_likeliest(logits: Tensor, numbers: Sequence[int]) -> list[int]:
        for row, number in zip(logits, numbers, strict=True):
            if len(trials[number].trained) < _COMPARED_TOKENS:
                trials[number].trained.append(row.float().softmax(-1).cpu())
        return logits.argmax(-1).tolist()

    def follow_answer(logits: Tensor, numbers: Sequence[int]) -> list[int]:
        for row, number in zip(logits, numbers, strict=True):
            trials[number].untrained.append(row.float().softmax(-1).cpu())
        return [
            it.answer[min(len(it.untrained), len(it.answer)) - 1] for it in map(trials.__getitem__, numbers)
        ]

    logger.info(
        f"The trained model answers {len(prompts)} prompts, in up to {CHECK_MAX_NEW_TOKENS} tokens each."
    )
    answers = engine.answer(prompts, decoding, CHECK_MAX_NEW_TOKENS, lambda: None, note_likeliest)
    for trial, answer in zip(trials, answers, strict=True):
        trial.answer = answer
        del trial.trained[len(answer) :]
    if meta_model.lora_config:
        with meta_model.model.disable_adapter():
            engine.answer(prompts, decoding, _COMPARED_TOKENS, lambda: None, follow_answer)
    engine.strategy.close()


@dataclass(frozen=True, kw_only=True)
class GgufCheckResult:
    """A move is the total variation of the next token's probabilities, averaged along the trained answers."""

    prompts: int
    same_answers: int
    stopped: int
    stopped_when_trained: int
    moved_by_export: float
    moved_by_fine_tune: float | None

    @property
    def loses_fine_tune(self) -> bool:
        learned = self.moved_by_fine_tune or _MAX_ROUNDING_VARIATION
        return self.moved_by_export > max(_NEGLIGIBLE_VARIATION, _MAX_FINE_TUNE_LOST * learned)


def check_gguf_file(
    server: LlamaServerClient,
    trials: list[ExportCheckPrompt],
    vocabulary: SpanTokenizer,
    stops: Sequence[int],
) -> GgufCheckResult:
    """Raise if the tokenizer, the template or a stop token is wrong."""
    tricky = vocabulary.encode([RenderedText(_TOKENIZER_TEST_TEXT, [], [])]).ids.tolist()
    _check_served_tokens(tricky, server.tokenize(_TOKENIZER_TEST_TEXT, as_prompt=False), vocabulary)
    for trial in trials:
        _check_served_prompt(server, trial, vocabulary)
    for token in {*stops[:1], *(it.answer[-1] for it in trials if it.answer[-1] in stops)}:
        if not server.stops_at(trials[0].prompt, token):
            raise ExportFailed(
                f"llama.cpp doesn't stop at {vocabulary.ids_to_tokens([token])[0]}, which ends the trained answers.",
                _UPGRADE_LLAMA_CPP_FIX,
            )
    answers = [server.answer(it.prompt, CHECK_MAX_NEW_TOKENS) for it in trials]
    by_export, by_fine_tune = [], []
    for trial in trials:
        for place, trained in enumerate(trial.trained):
            if served := server.greedy(trial.prompt + trial.answer[:place]):
                tokens = list(served)
                by_export.append(_total_variation(trained[tokens], torch.tensor(list(served.values()))))
                by_fine_tune += [
                    _total_variation(trained[tokens], it[tokens]) for it in trial.untrained[place : place + 1]
                ]
    return GgufCheckResult(
        prompts=len(trials),
        same_answers=sum(tokens == it.answer for (tokens, _), it in zip(answers, trials, strict=True)),
        stopped=sum(has_stopped for _, has_stopped in answers),
        stopped_when_trained=sum(it.answer[-1] in stops for it in trials),
        moved_by_export=statistics.fmean(by_export),
        moved_by_fine_tune=statistics.fmean(by_fine_tune) if by_fine_tune else None,
    )


def report_gguf_check(findings: GgufCheckResult, kind: str) -> None:
    """Say what was found. Raise if even an unquantised file is another model."""
    lost, learned = findings.moved_by_export, findings.moved_by_fine_tune
    if kind in UNQUANTIZED_GGUF_TYPES and lost > _MAX_ROUNDING_VARIATION:
        raise ExportFailed(
            f"even as {kind}, the next token's probabilities move by {lost:.0%} in llama.cpp.",
            _UPGRADE_LLAMA_CPP_FIX,
        )
    beside = "" if learned is None else f", and the fine-tune moved them by {learned:.1%}"
    logger.info(
        f"In llama.cpp, {findings.prompts} prompts have the trained tokens. {findings.same_answers} answers are the"
        f" trained model's, and {findings.stopped} stop. The export moved the next token's probabilities by"
        f" {lost:.1%}{beside}."
    )
    if findings.stopped_when_trained < findings.prompts:
        logger.warning(
            f"The trained model itself ends only {findings.stopped_when_trained} of these answers within"
            f" {CHECK_MAX_NEW_TOKENS} tokens."
        )
    if findings.loses_fine_tune:
        logger.warning(f"As {kind}, much of the fine-tune is lost.\nFix: {_suggest_finer_gguf_type(kind)}")
    elif findings.stopped < findings.stopped_when_trained:
        logger.warning(
            f"As {kind}, answers run on that the trained model ends.\nFix: {_suggest_finer_gguf_type(kind)}"
        )


def _suggest_finer_gguf_type(kind: str) -> str:
    finer = [it for it in ("q6_k", "q8_0", "f16", "f32") if GGUF_TYPES.index(it) > GGUF_TYPES.index(kind)]
    return f"Try --gguf_type {finer[0]}." if finer else _UPGRADE_LLAMA_CPP_FIX


def _total_variation(one: Tensor, other: Tensor) -> float:
    """Given for a few tokens. All others count as one."""
    return (((one - other).abs().sum() + (one.sum() - other.sum()).abs()) / 2).item()


def _check_served_prompt(
    server: LlamaServerClient, trial: ExportCheckPrompt, vocabulary: SpanTokenizer
) -> None:
    fix = "Use a newer llama.cpp, or train with a simpler --chat_template."
    try:
        text = server.template(trial.messages)
    except LlamaServerError as error:
        raise ExportFailed(f"llama.cpp can't apply the chat template: {error}", fix) from None
    served = server.tokenize(text, as_prompt=True)
    if served == trial.prompt:
        return
    ours, theirs = (it.removeprefix(vocabulary.bos).lstrip(" ") for it in (trial.text, text))
    if ours != theirs:
        start = len(os.path.commonprefix([ours, theirs]))  # noqa: RUF071
        raise ExportFailed(
            f"llama.cpp's chat template gives another prompt. After {ours[max(0, start - 30) : start]!r},"
            f" training had {ours[start : start + 40]!r}, and it writes {theirs[start : start + 40]!r}.",
            fix,
        )
    _check_served_tokens(trial.prompt, served, vocabulary)


def _check_served_tokens(trained: list[int], served: list[int], vocabulary: SpanTokenizer) -> None:
    for place, (ours, theirs) in enumerate(zip_longest(trained, served)):
        if ours != theirs:
            had, gives = (vocabulary.ids_to_tokens(it[place : place + 4]) for it in (trained, served))
            raise ExportFailed(
                f"llama.cpp's tokenizer gives other tokens. From token {place + 1} on, training had {had},"
                f" and it gives {gives}.",
                _UPGRADE_LLAMA_CPP_FIX,
            )
