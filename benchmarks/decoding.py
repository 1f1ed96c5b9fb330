"""Decoding on one CPU core, beside transformers' batched `generate` and llama.cpp's server.

taskset -c 1 python -m benchmarks.decoding gsm8k_test.jsonl

Ours samples from the 4-bit base with an adapter, and its time includes making the weights ready. The others run the
unquantised model in the same dtype. Each completion ends at its own stop token, so the figure is tokens a second.
"""

import argparse
import contextlib
import json
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import qlora_dist
from qlora_dist.export.llama_cpp import find_llama_cpp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAMETERS = 134_515_008


class Workload(NamedTuple):
    prompts: int
    samples: int
    temperature: float


WORKLOADS = {"1": Workload(1, 1, 0.0), "32": Workload(32, 1, 0.0), "8x8": Workload(8, 8, 1.0)}
Contender = Callable[[list[list[int]], Workload, int], int]
"""From prompts, a workload and the most new tokens to the number of tokens that were generated."""


@contextlib.contextmanager
def ours(dtype: str) -> Iterator[Contender]:
    with qlora_dist.Engine(MODEL, dtype=dtype, max_length=512) as engine:
        engine.forward_backward(engine.encode([{"prompt": "What is 2 + 3?", "completion": "5"}]))
        engine.optim_step(1e-5)  # So that the adapter isn't zero.

        def generate(prompts: list[list[int]], workload: Workload, most: int) -> int:
            samples = engine.sample(prompts, workload.samples, most, workload.temperature, seed=0)
            return sum(len(sample.token_ids) for own in samples for sample in own)

        yield generate


@contextlib.contextmanager
def transformers(dtype: str) -> Iterator[Contender]:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")

    def generate(prompts: list[list[int]], workload: Workload, most: int) -> int:
        torch.manual_seed(0)
        inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        sampling = {"do_sample": True, "temperature": workload.temperature, "top_k": 0, "top_p": 1.0}
        ids = model.generate(
            **inputs,
            **(sampling if workload.temperature else {"do_sample": False}),
            max_new_tokens=most,
            num_return_sequences=workload.samples,
        )
        rows, stop = ids[:, inputs["input_ids"].shape[1] :].tolist(), tokenizer.eos_token_id
        return sum(row.index(stop) + 1 if stop in row else len(row) for row in rows)

    yield generate


@contextlib.contextmanager
def llama_cpp(dtype: str) -> Iterator[Contender]:
    tools = find_llama_cpp(None)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def ask(path: str, body: object = None) -> dict:
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/{path}", body and json.dumps(body).encode()
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)

    def generate(prompts: list[list[int]], workload: Workload, most: int) -> int:
        options = {"n_predict": most, "temperature": workload.temperature, "top_k": 0, "top_p": 1, "min_p": 0}
        bodies = [
            {"prompt": it, "seed": seed, **options} for it in prompts for seed in range(workload.samples)
        ]
        with ThreadPoolExecutor(len(bodies)) as clients:
            return sum(
                it["tokens_predicted"] for it in clients.map(lambda body: ask("completion", body), bodies)
            )

    with tempfile.TemporaryDirectory() as name:
        folder, file = Path(name, "model"), Path(name, "model.gguf")
        shutil.copytree(
            snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]), folder
        )
        tools.convert_to_gguf(folder, file, {"float32": "f32", "bfloat16": "bf16"}[dtype])
        options = ["--threads", "1", "--parallel", "64", "--ctx-size", str(64 * 512), "--threads-http", "68"]
        command = [tools.server, "--model", file, "--host", "127.0.0.1", "--port", str(port), *options]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                while server.poll() is None:
                    with contextlib.suppress(OSError):
                        ask("health")
                        break
                    time.sleep(0.2)
                yield generate
            finally:
                server.kill()


CONTENDERS = {"qlora-dist": ours, "transformers": transformers, "llama.cpp": llama_cpp}


def memory_bandwidth() -> float:
    """Bytes a second at which one core reads a tensor that no cache holds."""
    tensor = torch.ones(2**27)
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        tensor.sum()
        seconds.append(time.perf_counter() - started)
    return tensor.nbytes / min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("questions", type=Path, help="GSM8K's JSON Lines.")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--max_new_tokens", type=int, default=256)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--contenders", nargs="+", default=list(CONTENDERS), choices=CONTENDERS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chats = [
        [{"role": "user", "content": json.loads(line)["question"]}]
        for line in arguments.questions.read_text().splitlines()
    ]
    prompts = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats[:33]
    ]
    weight_bytes = PARAMETERS * getattr(torch, arguments.dtype).itemsize
    bandwidth = memory_bandwidth()
    print(
        f"One core reads {bandwidth / 1e9:.1f} GB/s.\n\n| contender | workload | tokens | seconds | tokens/s |"
    )
    for name in arguments.contenders:
        with CONTENDERS[name](arguments.dtype) as generate:
            generate(prompts[-1:], WORKLOADS["1"], 4)
            for label in arguments.workloads:
                workload, started = WORKLOADS[label], time.perf_counter()
                tokens = generate(prompts[: workload.prompts], workload, arguments.max_new_tokens)
                seconds = time.perf_counter() - started
                share = (
                    f" {tokens / seconds * weight_bytes / bandwidth:.0%} of the bandwidth"
                    if label == "1"
                    else ""
                )
                print(
                    f"| {name} | {label} | {tokens} | {seconds:.1f} | {tokens / seconds:.1f} |{share}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
