"""The estimates in docs/memory.md: Llama 3's shapes on common GPUs, with the default settings.

python -m benchmarks.plan_table
"""

import tempfile

import torch

from benchmarks.random_model import write_config
from qlora_dist.config.settings import Settings
from qlora_dist.kernels.registry import LIGER_KERNELS, Kernel
from qlora_dist.memory.advice import HardwareAdvisor
from qlora_dist.memory.planner import DataLengths, Hardware
from qlora_dist.memory.sizes import ModelSizes, measure_model_sizes
from qlora_dist.models.lora import lora_config
from qlora_dist.models.meta_model import build_meta_model
from qlora_dist.models.skeleton import build_empty_model
from qlora_dist.models.source import open_model

GIB = 2**30
LENGTH = 2048
# Counts of GPUs, and the GiB of each.
GPUS = {
    "llama3-8b": [(1, 12), (1, 16), (1, 24), (2, 24), (1, 80), (8, 80)],
    "llama3-70b": [(2, 24), (4, 24), (8, 24), (2, 40), (1, 48), (2, 48), (1, 80), (8, 80)],
    "llama3-405b": [(8, 40), (4, 80), (8, 80), (16, 80), (8, 140)],
}
_WITHOUT_TRITON = frozenset(Kernel) - LIGER_KERNELS - {Kernel.FLEX_ATTENTION}


def main() -> None:
    lengths = DataLengths(LENGTH, LENGTH)
    print(
        "| model | GPUs | strategy | micro-batch, tokens | checkpointed blocks | each GPU, GiB | host, GiB |"
        " longest example |"
    )
    print("| --- " * 8 + "|")
    for shape, gpus in GPUS.items():
        with tempfile.TemporaryDirectory() as folder:
            write_config(folder, shape)
            settings = Settings.from_flat({"base_model": folder, "dataset": "data", "dtype": "bfloat16"})
            source = open_model(settings.model)
            bare = build_empty_model(source.config, torch.bfloat16)
            adapters = lora_config(bare, settings.adapter)
            meta_model = build_meta_model(source, bare, adapters, kernels=_WITHOUT_TRITON, loadable=False)
            sizes = measure_model_sizes(meta_model, on_cpu=False)

        def measured(_settings: Settings, sizes: ModelSizes = sizes) -> ModelSizes:
            return sizes

        for count, size in gpus:
            advisor = HardwareAdvisor(measured, settings, Hardware.of_gpus(count, size * GIB, None), lengths)
            best = advisor.fastest_fit()
            cells = "doesn't fit | | | |"
            if best:
                setup, choices = best.plan.setup, best.plan.choices
                words = [
                    setup.strategy,
                    *["offloaded"] * setup.offload,
                    *["activations offloaded"] * setup.offloads_activations,
                ]
                words += [f"sequence parallelism over {setup.sequence_parallel}"] * (
                    setup.sequence_parallel > 1
                )
                words += ["tiled MLP"] * bool(setup.tile_tokens)
                cells = (
                    f"{', '.join(words)} | {choices.micro_batch_tokens * setup.sequence_parallel:,}"
                    f" | {choices.checkpointed_blocks} of {len(sizes.blocks)}"
                    f" | {best.plan.estimate.total / GIB:.1f} | {best.host_bytes / GIB:.0f}"
                )
            longest = advisor.longest_example
            print(
                f"| {shape} | {count} x {size} GiB | {cells} | {f'{longest.tokens:,}' if longest else 'none'} |"
            )


if __name__ == "__main__":
    main()
