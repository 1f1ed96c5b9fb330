"""The time and the host memory that the start-up check's reference takes for a model of a real shape.

    python -m benchmarks.check_reference --shape llama3-70b --threads 8

The reference runs the same blocks however many a model has, so the random model here has only two.
"""

import argparse
import os
import tempfile
import threading
import time

import torch

from benchmarks.processes import private_bytes
from benchmarks.random_model import SHAPES, write_random_model
from qlora_dist.config.model import AdapterSettings, ModelSettings
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.checks.reference import HostReferenceModel, TrainableTensors
from qlora_dist.engine.checks.trace import ActivationTrace, HiddenStateLayout
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.memory.sizes import measure_model_sizes
from qlora_dist.models.source import open_model
from qlora_dist.runtime.host_memory import format_bytes, reuse_freed_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama3-70b")
    parser.add_argument(
        "--threads", type=int, default=torch.get_num_threads(), help="A rank's share of the cores."
    )
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(folder, arguments.shape, blocks=2)
        source = open_model(ModelSettings(base_model=folder, dtype="bfloat16"))
        model_planner = ModelPlanner(source, Ranks.alone(), trained=AdapterSettings())
        meta_model = model_planner.build(kernels=frozenset())
        reader = model_planner.open_weights(meta_model)
        named = meta_model.model.get_base_model().named_parameters()
        trained = TrainableTensors({name: tensor.detach() for name, tensor in named if tensor.requires_grad})
        hidden = torch.randn(48, source.config.get_text_config().hidden_size)
        real = ActivationTrace(inputs={0: hidden, 1: hidden})
        real.last_output = hidden
        tokens = torch.arange(48).view(3, 16)

        reuse_freed_memory()
        before = peak = private_bytes(os.getpid())
        done = threading.Event()

        def watch() -> None:
            nonlocal peak
            while not done.wait(0.02):
                peak = max(peak, private_bytes(os.getpid()))

        threading.Thread(target=watch, daemon=True).start()
        started, cpu_started = time.monotonic(), time.process_time()
        reference = HostReferenceModel(meta_model, reader, [0, 1], trained)
        trace = reference.run(
            tokens, HiddenStateLayout(tokens), real, lambda _, output: torch.ones_like(output)
        )
        seconds, cpu_seconds = time.monotonic() - started, time.process_time() - cpu_started
        done.set()
    assert trace.log_probs.isfinite().all() and all(it.isfinite().all() for it in trace.outputs.values())
    planned = measure_model_sizes(meta_model, on_cpu=False).reference_bytes
    print(
        f"{arguments.shape}, {arguments.threads} thread(s): {seconds:.1f} s, {cpu_seconds:.1f} CPU seconds,"
        f" and {format_bytes(peak - before)} of private memory, where the plan has {format_bytes(planned)}."
    )


if __name__ == "__main__":
    main()
