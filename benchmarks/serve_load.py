"""Loads `serve` with OpenAI's own client, a third of whose requests hang up early, and watches the server's memory.

    python -m benchmarks.serve_load [--requests 2000] [--clients 32]

It serves the tests' tiny model on the loopback, and exits with 1 if a reply is wrong or memory grows.
"""

import argparse
import asyncio
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import openai
import psutil

MODEL_NAME = "tiny"
_REPLY_TOKENS = 12
_ALLOWED_GROWTH_MIB = 10
_ROUNDS = 8
# It keeps the tiny model from ending its turn, so that a client that hangs up leaves work behind.
_NO_STOP = {"2": -100}


def _question(number: int) -> dict:
    messages = [{"role": "user", "content": f"Add {number}, {number % 7 * 'and so on, '}and 1."}]
    return {"model": MODEL_NAME, "messages": messages, "temperature": 0, "logit_bias": _NO_STOP}


async def _whole_reply(client: openai.AsyncOpenAI, number: int, *, stream: bool) -> tuple[str, int]:
    asked = _question(number) | {"max_tokens": _REPLY_TOKENS}
    if not stream:
        reply = await client.chat.completions.create(**asked)
        return reply.choices[0].message.content, reply.usage.completion_tokens
    streamed = await client.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [it async for it in streamed]
    return "".join(it.choices[0].delta.content or "" for it in chunks), last.usage.completion_tokens


async def _hang_up(client: openai.AsyncOpenAI, number: int, *, stream: bool) -> None:
    if stream:
        async with await client.chat.completions.create(**_question(number), stream=True) as chunks:
            async for chunk in chunks:
                if chunk.choices[0].delta.content:
                    return
    with contextlib.suppress(openai.APITimeoutError):
        await client.chat.completions.create(**_question(number), n=2, timeout=0.05)


def run_clients(url: str, key: str, numbers: range, clients: int) -> Counter[str]:
    """Sends a request for each number, so many at once, and counts how they end. Some are then repeated alone."""
    return asyncio.run(_run_clients(url, key, numbers, clients))


async def _run_clients(url: str, key: str, numbers: range, clients: int) -> Counter[str]:
    counts: Counter[str] = Counter()
    replies: dict[int, tuple[str, int]] = {}
    left = iter(numbers)

    async def work(client: openai.AsyncOpenAI) -> None:
        for number in left:
            if number % 3 == 0:
                await _hang_up(client, number, stream=number % 2 == 0)
                counts["hung up"] += 1
            else:
                replies[number] = await _whole_reply(client, number, stream=number % 2 == 0)
                counts["answered" if replies[number][1] == _REPLY_TOKENS else "wrong"] += 1

    async with openai.AsyncOpenAI(
        base_url=url, api_key=key, max_retries=0, http_client=openai.DefaultAsyncHttpxClient(trust_env=False)
    ) as client:
        await asyncio.gather(*(work(client) for _ in range(clients)))
        for number in list(replies)[:: max(1, len(replies) // 8)]:
            is_same = await _whole_reply(client, number, stream=False) == replies[number]
            counts["the same alone" if is_same else "wrong"] += 1
    return counts


@contextlib.contextmanager
def _running_server(model: str, key: str) -> Iterator[tuple[str, subprocess.Popen]]:
    flags = ["--base_model", model, "--dtype", "float32", "--port", "0", "--served_model_name", MODEL_NAME]
    with subprocess.Popen(
        [sys.executable, "-m", "qlora_dist", "serve", *flags],
        env=os.environ | {"QLORA_DIST_API_KEY": key, "OMP_NUM_THREADS": "1"},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if url := re.search(r"http://127\S+/v1", line):
                    break
            else:
                sys.exit("The server didn't start.")
            threading.Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
            yield url[0], process
        finally:
            process.terminate()
            process.wait()


def main() -> None:
    from tests.tiny import save_tiny_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    flags = parser.parse_args()
    key, each = os.urandom(16).hex(), flags.requests // _ROUNDS
    counts: Counter[str] = Counter()
    resident = []
    with (
        tempfile.TemporaryDirectory() as folder,
        _running_server(save_tiny_model(Path(folder)), key) as server,
    ):
        url, process = server
        watched = psutil.Process(process.pid)
        print("| requests | resident MiB | open files |\n| --- | --- | --- |")
        for start in range(0, each * _ROUNDS, each):
            counts += run_clients(url, key, range(start, start + each), flags.clients)
            resident.append(watched.memory_info().rss / 2**20)
            print(f"| {start + each:,} | {resident[-1]:.1f} | {watched.num_fds()} |", flush=True)
    growth = resident[-1] - resident[1]
    print(
        f"{dict(counts)}. Memory after the first quarter: {growth:+.1f} MiB. Exit code {process.returncode}."
    )
    sys.exit(int(bool(counts["wrong"] or growth > _ALLOWED_GROWTH_MIB or process.returncode)))


if __name__ == "__main__":
    main()
