"""Distillation is one run on any layout, and over a resume."""

import functools
import re
import shutil

import pytest

from tests.distill.conftest import assert_same_run, completions, distill
from tests.rl.test_same_run import LAYOUTS, SHARDED
from tests.runtime import faults
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

# With these, no gathered block is kept, and the embedding and the head are sharded by rows.
ALL_LAYOUTS = LAYOUTS | {
    f"lean {it}": {"strategy": it, "gradient_checkpointing": True} for it in ("fsdp", "zero3")
}


@pytest.fixture(scope="module")
def variants(flags, teachers):
    mixed = flags | {"lmbda": 0.6, "top_p": 0.9, "eval_metric": "chrf"}
    return {
        "larger": mixed | {"teacher_model": teachers["larger"], "beta": 0.5},
        "adapter": mixed | {"teacher_model": teachers["adapter"]},
    }


@pytest.fixture(scope="module")
def unbroken(variants, tmp_path_factory):
    return functools.cache(
        lambda name: distill(tmp_path_factory.mktemp("unbroken"), **variants[name]).succeeded()
    )


@pytest.mark.parametrize(
    ("layout", "variant"),
    sweep(
        [(layout, variant) for layout in ALL_LAYOUTS for variant in ("larger", "adapter")],
        usual=[("lean fsdp", "adapter")],
    ),
)
def test_two_ranks_give_the_run_of_one_process(variants, unbroken, tmp_path, layout, variant):
    outcome = distill(tmp_path, 2, **variants[variant] | {"per_device_batch_size": 3}, **ALL_LAYOUTS[layout])
    assert_same_run(outcome, unbroken(variant))
    assert outcome.result["strategy"] == ALL_LAYOUTS[layout]["strategy"]
    assert 0 < len(completions(tmp_path)) < 23

    held, whole = (base_weights_held(it) for it in (outcome, unbroken(variant)))
    assert len(held) == len(whole) == (2 if variant == "larger" else 1)
    if layout.removeprefix("lean ") in SHARDED and layout != "fsdp1":
        assert all(own < 0.6 * all_of_it for own, all_of_it in zip(held, whole, strict=True))


def base_weights_held(outcome):
    """The KiB of base weights that rank 0 holds of each model that is loaded."""
    return [float(it) for it in re.findall(r"rank 0 on \S+ holds ([\d.]+) KiB", outcome.console)]


@pytest.mark.exhaustive
def test_it_goes_on_after_a_kill_on_other_ranks_with_a_teacher_that_has_moved(variants, unbroken, tmp_path):
    flags, folder = variants["larger"] | {"save_steps": 2}, tmp_path / "run"
    assert distill(folder, **flags, before=faults.in_update(4, faults.send("SIGKILL"))).codes == [-9]
    assert completions(folder)[-1]["step"] == 3
    flags["teacher_model"] = shutil.copytree(flags["teacher_model"], tmp_path / "moved")
    resumed = distill(folder, 2, **flags, strategy="zero3")
    assert "checkpoint-2" in resumed.console and "Scoring the teacher" not in resumed.console
    assert_same_run(resumed, unbroken("larger"))
