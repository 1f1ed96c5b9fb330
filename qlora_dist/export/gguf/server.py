"""A llama-server of our own, on this machine, for as long as the check takes."""

import contextlib
import http.client
import json
import math
import os
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qlora_dist.export.gguf.tools import ExportFailed, last_lines

_LIKELIEST = 20
_SECONDS_TO_ANSWER = 3600
_GREEDY = {"temperature": 0, "repeat_penalty": 1}


class RequestRefused(Exception):
    pass


@dataclass(frozen=True)
class Server:
    port: int
    key: str

    def ask(self, path: str, body: dict[str, object] | None = None) -> Any:
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, _SECONDS_TO_ANSWER)
        ) as link:
            content = None if body is None else json.dumps(body)
            link.request("POST" if body else "GET", path, content, {"Authorization": f"Bearer {self.key}"})
            response = link.getresponse()
            answer = json.loads(response.read().decode(errors="replace"))
        if response.status != 200:
            raise RequestRefused(answer.get("error", {}).get("message", response.reason))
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

    def likeliest(self, prompt: Sequence[int]) -> dict[int, float]:
        """The next token's probabilities. Empty where that token is half a character, for which it lists none."""
        found = self.ask("/completion", {"prompt": prompt, "n_predict": 1, "n_probs": _LIKELIEST, **_GREEDY})
        steps = found.get("completion_probabilities") or [{"top_logprobs": []}]
        return {it["id"]: math.exp(it["logprob"]) for it in steps[0]["top_logprobs"]}


@contextlib.contextmanager
def serving(program: Path, model: Path, context: int) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = Server(probe.getsockname()[1], secrets.token_hex())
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
    words += ["--ctx-size", str(context), "--parallel", "1", "--threads", str(_threads())]
    # The user's own settings for their server must not change what is checked.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            words, env=environment | {"LLAMA_API_KEY": server.key}, stdout=log, stderr=subprocess.STDOUT
        )
        try:
            while not _is_ready(server):
                if process.poll() is not None:
                    raise ConnectionError("it ended while loading")
                time.sleep(0.1)
            yield server
        except (OSError, http.client.HTTPException, RequestRefused) as error:
            log.seek(0)
            raise ExportFailed(
                f"llama-server can't serve the file ({error}):{last_lines(log.read())}",
                "Use a newer llama.cpp, with a converter of the same release.",
            ) from None
        finally:
            process.kill()
            process.wait()


def _threads() -> int:
    """By itself it counts the machine's cores, and not those that this job may use."""
    return int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0)))


def _is_ready(server: Server) -> bool:
    try:
        server.ask("/health")
    except (ConnectionError, RequestRefused):
        return False
    return True
