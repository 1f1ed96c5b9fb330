import numpy as np
import pytest

from qlora_dist.config.settings import Settings
from qlora_dist.engine.tokenizer import read_retained_set
from qlora_dist.rl.retention import ANSWERS_FILE
from qlora_dist.tools.inspect import tokenize_without_weights
from tests import tiny
from tests.export.adapters import peft_adapter
from tests.vision.runs import image_index, seeing  # noqa: F401


def chat_rows(count):
    """Every third is a bare prompt. Some are longer than any row of the task."""
    rows = [
        {"prompt": f"Say {n} {'again ' * (n % 7)}", "completion": f"{n}! " * (1 + n % 5)}
        for n in range(count)
    ]
    return [row if n % 3 else {"prompt": row["prompt"]} for n, row in enumerate(rows)]


def retained_set(flags):
    given = {name: str(it) if name == "cache_dir" else it for name, it in flags.items() if it is not None}
    settings = Settings.from_flat(given | {"init_adapter": None})
    source, data = tokenize_without_weights(settings)
    return read_retained_set(settings, source, data.prompt_format)


def written_answers(outcome):
    """The reference's, by their prompts' places, from the run's last checkpoint."""
    with np.load(outcome.folder / f"checkpoint-{outcome.result['steps']}" / ANSWERS_FILE) as stored:
        answers = np.split(stored["tokens"], stored["ends"][:-1])
        return {place: it.tolist() for place, it in zip(stored["places"].tolist(), answers, strict=True)}


@pytest.fixture(scope="session")
def flags(base, tmp_path_factory):
    path = tiny.write_jsonl(tmp_path_factory.mktemp("retained") / "chat.jsonl", chat_rows(30))
    own = {"retain_dataset": path, "retain_weight": 3.0, "retain_max_new_tokens": 6}
    return base | own | {"max_steps": 4, "learning_rate": 2e-2}


@pytest.fixture(scope="session")
def variants(flags, tmp_path_factory):
    """The reference is the adapter switched off, another on the same base, or a model that is loaded apart."""
    folder = tmp_path_factory.mktemp("initial")
    peft_adapter(folder / "lora", flags["base_model"])
    peft_adapter(folder / "dora", flags["base_model"], use_dora=True)
    return {
        "lora": flags,
        "adapter": flags | {"init_adapter": str(folder / "lora"), "lora_r": None},
        # The plain loop exempts DoRA's magnitudes from weight decay, and transformers doesn't.
        "dora": flags | {"init_adapter": str(folder / "dora"), "lora_r": None, "weight_decay": 0},
        # At first, embeddings that only retained rows use have rounding as their gradient, which Adam scales up.
        "full": flags | {"lora_r": 0, "learning_rate": 3e-3, "adam_epsilon": 1e-5},
    }
