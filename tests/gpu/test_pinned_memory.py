"""The estimate of pinned host memory, against what an offloading run pins."""

import functools

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from qlora_dist.memory import weights
from qlora_dist.training import job
from tests.families import save_family
from tests.gpu.checks import needs_deepspeed
from tests.gpu.devices import ARE_REAL

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def note_pinned_bytes(note):
    """A real GPU's allocator says what it took. For an emulated one, each call is rounded as it would be."""
    asked, before = [], []
    pin, build = torch.Tensor.pin_memory, job.build_trainer

    def noting_pin(tensor, *args):
        asked.append(2 ** (tensor.nbytes - 1).bit_length())
        return pin(tensor, *args)

    def taken():
        return torch.cuda.host_memory_stats()["allocated_bytes.current"] if ARE_REAL else sum(asked)

    def noting_build(*args, **kwargs):
        before.append(taken())
        return build(*args, **kwargs)

    def noting_estimate(*args):
        latest[:] = [count(*args)]
        return latest[0]

    latest, count = [], weights.pinned_bytes
    torch.Tensor.pin_memory, job.build_trainer, weights.pinned_bytes = (
        noting_pin,
        noting_build,
        noting_estimate,
    )
    register_optimizer_step_post_hook(lambda *_: note.write_text(f"{latest[0]} {taken() - before[0]}"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "strategy",
    [
        "fsdp",
        pytest.param("zero3", marks=needs_deepspeed),
        pytest.param("zero2", marks=[needs_deepspeed, pytest.mark.exhaustive]),
    ],
)
def test_the_estimate_is_what_is_pinned(gpus, base, tmp_path, strategy):
    # Each matrix is a little over a power of two.
    model = save_family(tmp_path / "model", "llama", hidden_size=576, intermediate_size=2048, head_dim=128)
    flags = {**base, "base_model": model, "strategy": strategy, "offload": True, "max_steps": 1}
    flags |= {"dtype": "float16", "global_batch_size": 4, "per_device_batch_size": 2}
    gpus.train(**flags, fault=functools.partial(note_pinned_bytes, tmp_path / "note")).succeeded()
    planned, pinned = map(int, (tmp_path / "note").read_text().split())
    assert planned == pytest.approx(pinned, rel=0.15)
