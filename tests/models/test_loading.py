"""Quantising shared among ranks, checkpoints that are 4-bit already, and files that lack something."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from bitsandbytes import functional as bnb
from safetensors.torch import load_file, save_file

from qlora_dist.distributed.ranks import Ranks
from qlora_dist.models import quantize
from tests import reference as plain
from tests.ranks import CONTEXT, train
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

# Uneven shares, a last block that isn't full, fewer blocks than ranks, experts, and several chunks.
SHAPES = [(70, 64), (9, 40), (2, 32), (5, 24, 40), (1030, 1024)]


def _quantise_on_a_rank(rank, world_size, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world_size)
    peers = Ranks(rank, world_size, rank, world_size, device=None, watchdog=None)
    for shape in SHAPES:
        for kind, dtype in (("nf4", torch.float32), ("fp4", torch.bfloat16)):
            weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
            read = CountingReader(weight.flatten())
            packed, state = quantize.quantize(read, weight.shape, kind, dtype, torch.device("cpu"), peers)
            expected, expected_state = bnb.quantize_4bit(weight, quant_type=kind, compress_statistics=True)
            assert packed.view(torch.uint8).flatten().equal(expected.flatten())
            torch.testing.assert_close(
                state.as_dict(packed=True), expected_state.as_dict(packed=True), rtol=0, atol=0
            )
            assert read.elements < weight.numel() / world_size + quantize.BLOCK_SIZE
    dist.destroy_process_group()


@dataclass
class CountingReader:
    values: torch.Tensor
    elements: int = 0

    def __call__(self, start, stop):
        self.elements += stop - start
        return self.values[start:stop]


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_each_rank_quantises_its_share_and_all_get_bitsandbytes_own_bits(world_size, tmp_path):
    processes = [
        CONTEXT.Process(target=_quantise_on_a_rank, args=(rank, world_size, tmp_path), daemon=True)
        for rank in range(world_size)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(240)
    assert [process.exitcode for process in processes] == [0] * world_size


@pytest.fixture(scope="module")
def short(base):
    return {**base, "max_steps": 3}


@pytest.fixture(scope="module")
def four_bit(llama, tmp_path_factory):
    """As transformers saves it."""
    folder = tmp_path_factory.mktemp("four_bit")
    shutil.copytree(llama, folder, dirs_exist_ok=True)
    plain.load_base(llama).save_pretrained(folder)
    assert load_file(folder / "model.safetensors")["model.layers.0.mlp.up_proj.weight"].dtype == torch.uint8
    return folder


@pytest.fixture(scope="module")
def original(short):
    return plain.train_plainly(short)


@pytest.mark.parametrize(
    ("strategy", "ranks"), sweep([("auto", 1), ("fsdp", 2), ("zero3", 2)], usual=[("fsdp", 2)])
)
def test_a_4_bit_checkpoint_trains_like_the_original(short, four_bit, original, tmp_path, strategy, ranks):
    outcome = train(tmp_path, ranks, **{**short, "base_model": four_bit}, strategy=strategy).succeeded()
    assert "nf4 already" in outcome.console
    original.check(outcome)


def test_a_missing_tensor_is_refused_on_every_rank(short, llama, tmp_path):
    folder = Path(shutil.copytree(llama, tmp_path / "model"))
    tensors = load_file(Path(llama, "model.safetensors"))
    del tensors["model.layers.1.self_attn.k_proj.weight"]
    save_file(tensors, folder / "model.safetensors")
    outcome = train(tmp_path / "run", 2, **{**short, "base_model": folder})
    assert outcome.codes == [2, 2]
    assert "lack 1 of the model's tensors, such as model.layers.1.self_attn.k_proj.weight" in outcome.console
    assert "Traceback" not in outcome.console
