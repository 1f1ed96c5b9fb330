"""Images on a GPU."""

import re

import pytest

from tests.gpu.checks import SYNCS_IN_AN_UPDATE, TOLERANCES, assert_whole_fast_step
from tests.gpu.devices import ARE_REAL
from tests.gpu.emulator import H100, T4
from tests.sweeps import sweep
from tests.vision.models import MAIN
from tests.vision.runs import image_index, seeing  # noqa: F401
from tests.vision.test_same_run import expected

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# The tiny hybrid magnifies rounding: in bfloat16 plain transformers is itself 2.6% off its float32 gradient.
STEADY = [name for name in MAIN if name != "qwen3_5"]


@pytest.mark.parametrize("name", sweep([(name,) for name in MAIN], usual=[("qwen3_vl",)]))
def test_float32_gives_what_transformers_does_on_a_cpu(gpus, seeing, image_index, name):  # noqa: F811
    outcome = gpus.train(**seeing(name)).succeeded()
    assert_whole_fast_step(outcome)
    # A real GPU may compute float32 as TF32.
    expected(seeing(name), name, image_index).check(outcome, 5e-3 if ARE_REAL else 1e-4)


@pytest.mark.parametrize(
    ("name", "gpu", "dtype", "ranks", "train_vision"),
    sweep(
        [(name, H100, "bfloat16", 2, True) for name in STEADY]
        + [(name, T4, "float16", 1, False) for name in STEADY],
        usual=[("idefics3", T4, "float16", 1, False)],
    ),
)
def test_16_bits_stay_within_rounding(gpus, seeing, image_index, name, gpu, dtype, ranks, train_vision):  # noqa: F811
    flags = {**seeing(name), "train_vision": train_vision}
    outcome = gpus.train(ranks, gpu=gpu, **flags | {"dtype": dtype, "report_prompts": 1}).succeeded()
    assert_whole_fast_step(outcome)
    plain = expected(flags, name, image_index)
    loss, norm = TOLERANCES[dtype]
    assert outcome.column("loss") == pytest.approx(plain.losses, abs=loss)
    assert outcome.column("grad_norm") == pytest.approx(plain.grad_norms, rel=norm)
    if name == "idefics3" and not train_vision:
        # In the second epoch the tower's outputs are read back, which makes the host wait for nothing.
        # The run's last update also saves, which waits in other places.
        syncs = outcome.events.syncs(3)
        in_step = sum(
            count
            for place, count in syncs.items()
            if re.search("/qlora_dist/(engine/(?!checks/)|vision/|losses/|kernels/)", place)
        )
        assert in_step == SYNCS_IN_AN_UPDATE, syncs
