import functools

import pytest

from tests.families import save_family
from tests.gpu.devices import ARE_REAL, GPUs
from tests.gpu.emulator.servers import require_emulator

SYSTEM_PROMPT = "You add numbers. Write the sum out, and then give its value."


@pytest.fixture(scope="session")
def gpus(tmp_path_factory):
    if not ARE_REAL:
        require_emulator()
    return GPUs(tmp_path_factory)


@pytest.fixture(scope="session")
def bundles(base, tmp_path_factory):
    """Flags that put many features in one run. Its updates have 10, 10, 3, 10 and 10 examples."""
    common = {
        **base,
        "global_batch_size": 10,
        "max_steps": 5,
        "warmup_steps": 0,
        "eval_steps": 5,
        "save_steps": 3,
        "system_prompt": SYSTEM_PROMPT,
    }
    # The window ends inside the system prompt, which the examples share.
    mistral = save_family(tmp_path_factory.mktemp("mistral"), "mistral", sliding_window=48, vocab_size=259)
    return {
        "lora": {**common, "neftune_noise_alpha": 5},
        "tokens": {
            **common,
            "base_model": mistral,
            "neftune_noise_alpha": 5,
            "system_prompt": f"<|task|>{SYSTEM_PROMPT}",
            "train_tokens": "<|task|>,<|im_end|>",
        },
        "experts": {**common, "base_model": save_family(tmp_path_factory.mktemp("mixtral"), "mixtral")},
        "full": {**common, "lora_r": 0, "learning_rate": 1e-3},
    }


@pytest.fixture(scope="session")
def on_cpu(gpus, bundles):
    """The run of one CPU process, for a bundle and a type."""
    return functools.cache(lambda bundle, dtype: gpus.train_on_cpu(**{**bundles[bundle], "dtype": dtype}))
