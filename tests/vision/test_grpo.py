"""GRPO on prompts with images."""

import pytest

from tests.rl.conftest import assert_same_run, grpo

pytestmark = pytest.mark.slow

REWARD = """
def letters(completions, images, **_):
    assert all(it.width > 0 for it in images[0])
    return [sum(map(str.isalpha, str(it))) for it in completions]
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("idefics3", {}),
        ("gemma3", {"train_vision": True, "beta": 0.1}),
        ("qwen3_vl", {}),
        ("qwen3_5", {}),
    ],
)
def test_sampling_and_training_see_the_same_images_on_any_layout(seeing, tmp_path, name, own):
    (tmp_path / "reward.py").write_text(REWARD)
    flags = seeing(name) | own | {"reward_funcs": f"{tmp_path}/reward.py:letters", "max_steps": 2}
    flags |= {"num_generations": 3, "max_completion_length": 6}
    expected = grpo(tmp_path / "one", **flags).succeeded()
    assert "Images:" in expected.console
    assert_same_run(grpo(tmp_path / "two", 2, **flags, strategy="fsdp"), expected)
