"""Runs llama.cpp's converter, quantiser and server, and checks a GGUF file against the trained model."""

import contextlib
import functools
import http.client
import importlib.util
import json
import logging
import math
import os
import re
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
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qlora_dist.config.commands import GGUF_TYPES
from qlora_dist.data.render.tokens import RenderedText, SpanTokenizer
from qlora_dist.engine.inference import layout_settings, plan_completions
from qlora_dist.engine.load import load_engine
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.errors import ExplainedError, InputError
from qlora_dist.generation.sampling import Request, force_token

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
# The server parses even a plain completion, which fails only on bytes that are not UTF-8. Releases word it differently.
_NOT_UTF8 = re.compile("Failed to parse input at pos|does not match the expected .* format")

CHECK_MAX_NEW_TOKENS = 256
_COMPARED_TOKENS = 24

# Pre-tokenizers differ in how they cut numbers, contractions and runs of spaces.
_TOKENIZER_TEST_TEXT = "In 2024 we'd paid $1,234.56 (net)...  OK?\n\n    x += 100000; naïve café"
_MAX_FINE_TUNE_LOST = 0.25
_NEGLIGIBLE_VARIATION = 0.01
_MAX_ROUNDING_VARIATION = 0.25
_UPGRADE_LLAMA_CPP_FIX = "Use a newer llama.cpp, or serve the folder that `qlora-dist merge` writes."


class ExportFailed(ExplainedError):
    """An export that wrote nothing, with its cause and its fix."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"The export failed, so nothing was written: {cause}", fix)


@dataclass(frozen=True)
class LlamaCppTools:
    """The paths of llama.cpp's converter, quantiser and server."""

    converter: Path
    quantizer: Path
    server: Path

    def convert_to_gguf(self, model: Path, target: Path, kind: str) -> None:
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
    """Find llama.cpp's programs under `folder`, as a clone, a release or conda lays them out; or else on PATH."""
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


def _format_output_tail(output: str) -> str:
    return "".join(f"\n  {line[:300]}" for line in output.strip().splitlines()[-4:])


def _run_llama_cpp_tool(name: str, argv: Sequence[str | Path]) -> None:
    # For some models the converter would fetch and run code from the hub.
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    try:
        done = subprocess.run(
            argv,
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
            f"llama.cpp's {name} ended with {done.returncode}:{_format_output_tail(done.stdout)}",
            "If it doesn't know this model or its tokenizer, use a newer llama.cpp, or serve `qlora-dist merge`'s"
            " folder. Otherwise check that the disk has room for twice the model.",
        )


class LlamaServerError(Exception):
    """llama-server refused a request."""


@dataclass(frozen=True)
class LlamaServerClient:
    """HTTP client of the llama-server that the export started on this machine."""

    port: int
    key: str

    def request_json(self, path: str, body: dict[str, object] | None = None) -> Any:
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

    def apply_chat_template(self, messages: list[dict[str, str]]) -> str:
        return self.request_json("/apply-template", {"messages": messages})["prompt"]

    def tokenize(self, text: str, *, as_prompt: bool) -> list[int]:
        return self.request_json("/tokenize", {"content": text, "add_special": as_prompt})["tokens"]

    def generate(self, prompt: Sequence[int], max_new_tokens: int) -> tuple[list[int], bool]:
        """Return the greedy completion's tokens, and whether it stopped by itself."""
        if not (found := self._complete(prompt, n_predict=max_new_tokens, return_tokens=True)):
            raise ExportFailed(
                "in llama.cpp the model writes bytes that are not UTF-8, and llama-server refuses to return them.",
                "If `qlora-dist generate` shows broken characters too, train the model further. Otherwise give a"
                " finer --gguf_type, such as f16.",
            )
        return found["tokens"], found["stop_type"] == "eos"

    def stops_at(self, prompt: Sequence[int], token: int) -> bool:
        """Whether the server ends a completion at `token`, when that is forced."""
        return self._complete(prompt, n_predict=2, logit_bias=[[token, 1e4]]).get("stop_type") == "eos"

    def next_token_probs(self, prompt: Sequence[int]) -> dict[int, float]:
        """Return the top next tokens' probabilities. The server lists none where that token is part of a character."""
        found = self._complete(prompt, n_predict=1, n_probs=_SERVER_TOP_LOG_PROBS)
        steps = found.get("completion_probabilities") or [{"top_logprobs": []}]
        return {it["id"]: math.exp(it["logprob"]) for it in steps[0]["top_logprobs"]}

    def _complete(self, prompt: Sequence[int], **options: object) -> dict[str, Any]:
        """Return the server's answer with a greedy completion. It is empty if that is not UTF-8."""
        try:
            return self.request_json("/completion", {"prompt": prompt, **options, **_GREEDY})
        except LlamaServerError as error:
            if _NOT_UTF8.search(str(error)):
                return {}
            raise


@contextlib.contextmanager
def start_llama_server(program: Path, model: Path, context: int) -> Iterator[LlamaServerClient]:
    """Serve `model` on a free local port for as long as the body runs."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = LlamaServerClient(probe.getsockname()[1], secrets.token_hex())
    argv = [str(program), "--model", str(model), "--jinja", "--ctx-size", str(context)]
    argv += ["--host", "127.0.0.1", "--port", str(server.port)]
    argv += ["--parallel", "1", "--threads", str(_server_thread_count())]
    # The user's own settings for their server must not change what is checked.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            argv, env=environment | {"LLAMA_API_KEY": server.key}, stdout=log, stderr=subprocess.STDOUT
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
                f"llama-server can't serve the file ({error}):{_format_output_tail(log.read())}",
                "Use a newer llama.cpp, with a converter of the same release.",
            ) from None
        finally:
            process.kill()
            process.wait()


def _server_thread_count() -> int:
    """Count the cores that this job may use. The server would count all of the machine's."""
    return int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0)))


def _is_server_ready(server: LlamaServerClient) -> bool:
    try:
        server.request_json("/health")
    except (ConnectionError, LlamaServerError):
        return False
    return True


@dataclass
class ExportCheckPrompt:
    """A prompt on which the GGUF file is checked, and the trained model's outputs for it."""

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


def generate_expected_outputs(
    model_planner: ModelPlanner, trials: list[ExportCheckPrompt], stops: Sequence[int]
) -> None:
    """Fill in the trials by the base as it was trained against, with the adapter unmerged."""
    longest = max(len(it.prompt) for it in trials)
    plan = plan_completions(
        layout_settings(),
        model_planner,
        model_planner.build(),
        stops,
        prompt_tokens=longest,
        new_tokens=CHECK_MAX_NEW_TOKENS,
    )
    engine = load_engine(plan)

    def record_trained(trial: ExportCheckPrompt, logits: Tensor, so_far: Sequence[int]) -> Tensor:
        if len(so_far) < _COMPARED_TOKENS:
            trial.trained[len(so_far) :] = [logits.softmax(-1).cpu()]
        return logits

    def record_untrained(trial: ExportCheckPrompt, logits: Tensor, so_far: Sequence[int]) -> Tensor:
        trial.untrained[len(so_far) :] = [logits.softmax(-1).cpu()]
        return force_token(logits, trial.answer[len(so_far)])

    logger.info(
        f"The trained model generates for {len(trials)} prompts, up to {CHECK_MAX_NEW_TOKENS} tokens each."
    )
    requests = [
        Request(it.prompt, CHECK_MAX_NEW_TOKENS, logits_processor=functools.partial(record_trained, it))
        for it in trials
    ]
    for trial, request in zip(trials, engine.sample(requests), strict=True):
        trial.answer = request.token_ids
    if plan.meta_model.lora_config:
        with engine.adapter_disabled():
            engine.sample(
                [
                    Request(
                        it.prompt, len(it.trained), logits_processor=functools.partial(record_untrained, it)
                    )
                    for it in trials
                ]
            )
    engine.close()


@dataclass(frozen=True, kw_only=True)
class GgufCheckResult:
    """How far the served GGUF file is from the trained model: the content of export.json.

    A move is the total variation of the next token's probabilities, averaged along the trained completions.
    """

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
    """Compare the served file with the trained model. Raise if the tokenizer, template or a stop token is wrong."""
    tricky = vocabulary.encode([RenderedText(_TOKENIZER_TEST_TEXT, [], [])]).ids.tolist()
    _check_served_tokens(tricky, server.tokenize(_TOKENIZER_TEST_TEXT, as_prompt=False), vocabulary)
    for trial in trials:
        _check_served_prompt(server, trial, vocabulary)
    for token in {*stops[:1], *(it.answer[-1] for it in trials if it.answer[-1] in stops)}:
        if not server.stops_at(trials[0].prompt, token):
            raise ExportFailed(
                f"llama.cpp doesn't stop at {vocabulary.ids_to_tokens([token])[0]}, where the trained model stops.",
                _UPGRADE_LLAMA_CPP_FIX,
            )
    answers = [server.generate(it.prompt, CHECK_MAX_NEW_TOKENS) for it in trials]
    by_export, by_fine_tune = [], []
    for trial in trials:
        for place, trained in enumerate(trial.trained):
            if served := server.next_token_probs(trial.prompt + trial.answer[:place]):
                tokens = list(served)
                by_export.append(_total_variation(trained[tokens], torch.tensor(list(served.values()))))
                by_fine_tune += [
                    _total_variation(trained[tokens], it[tokens]) for it in trial.untrained[place : place + 1]
                ]
    if not by_export:
        raise ExportFailed(
            "every token of the completions is only part of a character, for which llama-server gives no"
            " probabilities.",
            "Give other prompts as --dataset.",
        )
    return GgufCheckResult(
        prompts=len(trials),
        same_answers=sum(tokens == it.answer for (tokens, _), it in zip(answers, trials, strict=True)),
        stopped=sum(has_stopped for _, has_stopped in answers),
        stopped_when_trained=sum(it.answer[-1] in stops for it in trials),
        moved_by_export=statistics.fmean(by_export),
        moved_by_fine_tune=statistics.fmean(by_fine_tune) if by_fine_tune else None,
    )


def report_gguf_check(findings: GgufCheckResult, kind: str) -> None:
    """Log what the check found. Raise if even an unquantised file is another model."""
    lost, learned = findings.moved_by_export, findings.moved_by_fine_tune
    if kind in UNQUANTIZED_GGUF_TYPES and lost > _MAX_ROUNDING_VARIATION:
        raise ExportFailed(
            f"even as {kind}, the next token's probabilities move by {lost:.0%} in llama.cpp.",
            _UPGRADE_LLAMA_CPP_FIX,
        )
    beside = "" if learned is None else f", and the fine-tune moved them by {learned:.1%}"
    logger.info(
        f"In llama.cpp, {findings.prompts} prompts have the trained tokens. {findings.same_answers} completions"
        f" are the trained model's, and {findings.stopped} stop. The export moved the next token's"
        f" probabilities by {lost:.1%}{beside}."
    )
    if findings.stopped_when_trained < findings.prompts:
        logger.warning(
            f"The trained model itself ends only {findings.stopped_when_trained} of these completions within"
            f" {CHECK_MAX_NEW_TOKENS} tokens."
        )
    if findings.loses_fine_tune:
        logger.warning(f"As {kind}, much of the fine-tune is lost.\nFix: {_suggest_finer_gguf_type(kind)}")
    elif findings.stopped < findings.stopped_when_trained:
        logger.warning(
            f"As {kind}, completions run on that the trained model ends.\nFix: {_suggest_finer_gguf_type(kind)}"
        )


def _suggest_finer_gguf_type(kind: str) -> str:
    finer = [it for it in ("q6_k", "q8_0", "f16", "f32") if GGUF_TYPES.index(it) > GGUF_TYPES.index(kind)]
    return f"Try --gguf_type {finer[0]}." if finer else _UPGRADE_LLAMA_CPP_FIX


def _total_variation(one: Tensor, other: Tensor) -> float:
    """Return the distance of two distributions that are given for a few tokens. All others count as one."""
    return (((one - other).abs().sum() + (one.sum() - other.sum()).abs()) / 2).item()


def _check_served_prompt(
    server: LlamaServerClient, trial: ExportCheckPrompt, vocabulary: SpanTokenizer
) -> None:
    fix = "Use a newer llama.cpp, or train with a simpler --chat_template."
    try:
        text = server.apply_chat_template(trial.messages)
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
