"""The estimates in docs/memory.md: Llama 3's shapes on common cards, with the default settings.

python -m benchmarks.plan_table
"""

import tempfile

import torch

from benchmarks.random_model import write_config
from qlora_dist.config.settings import Settings
from qlora_dist.model.adapters.lora import lora_config
from qlora_dist.model.blueprint import draw_blueprint
from qlora_dist.model.skeleton import build_skeleton
from qlora_dist.model.source import open_model
from qlora_dist.ops.kernels import FROM_LIGER, Kernel
from qlora_dist.planning import advice, describe
from qlora_dist.planning.choose import Lengths
from qlora_dist.planning.memory.sizes import ModelSizes, measure

GIB = 2**30
LENGTH = 2048
# Counts of cards, and the GiB of each.
CARDS = {
    "llama3-8b": [(1, 12), (1, 16), (1, 24), (2, 24), (1, 80), (8, 80)],
    "llama3-70b": [(2, 24), (4, 24), (8, 24), (2, 40), (1, 48), (2, 48), (1, 80), (8, 80)],
    "llama3-405b": [(8, 48), (4, 80), (8, 80), (16, 80), (8, 140)],
}
_WITHOUT_TRITON = frozenset(Kernel) - FROM_LIGER - {Kernel.FLEX_ATTENTION}


def main() -> None:
    lengths = Lengths(LENGTH, LENGTH)
    print(
        "| model | cards | strategy | micro-batch, tokens | blocks recomputed | each card, GiB | host, GiB |"
    )
    print("| --- " * 7 + "|")
    for shape, cards in CARDS.items():
        with tempfile.TemporaryDirectory() as folder:
            write_config(folder, shape)
            settings = Settings.from_flat({"base_model": folder, "dataset": "data", "dtype": "bfloat16"})
            source = open_model(settings.model)
            bare = build_skeleton(source.config, torch.bfloat16)
            adapters = lora_config(bare, settings.adapter)
            blueprint = draw_blueprint(source, bare, adapters, kernels=_WITHOUT_TRITON, loadable=False)
            sizes = measure(blueprint, on_cpu=False)

        def measured(_settings: Settings, sizes: ModelSizes = sizes) -> ModelSizes:
            return sizes

        for count, size in cards:
            best = advice.fastest(
                measured, settings, advice.Hardware.of_gpus(count, size * GIB, None), lengths
            )
            cells = "doesn't fit | | | |"
            if best:
                choices = best.plan.choices
                cells = (
                    f"{best.setup.strategy}{', offloaded' if best.setup.offload else ''}"
                    f" | {choices.micro_batch_tokens:,} | {choices.recomputed_blocks} of {len(sizes.blocks)}"
                    f" | {best.plan.estimate.total / GIB:.1f} | {best.host_bytes / GIB:.0f}"
                )
            print(f"| {shape} | {count} x {size} GiB | {cells} |")
        if shape == "llama3-70b":
            two = advice.Hardware.of_gpus(2, 24 * GIB, None)
            on_two_cards = describe.as_text(advice.advise(measured, settings, two, lengths))
    print(f"\n{on_two_cards}")


if __name__ == "__main__":
    main()
