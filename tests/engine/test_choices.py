"""The probabilities of choices against one plain pass for each, and what is computed for them."""

import itertools
import json

import pytest
import torch

import qlora_dist
from qlora_dist.engine import forward
from qlora_dist.errors import InputError
from tests import reference as plain
from tests import tiny
from tests.families import save_family
from tests.sweeps import sweep
from tests.vision import reference as with_pixels
from tests.vision.runs import image_index, seeing  # noqa: F401

pytestmark = pytest.mark.slow

# Of like length, so that a random model finds several likely. Some start alike, and one is another's start.
LABELS = ["".join(it) for it in itertools.product("ab", "cd", "efg")] + ["acef", "xyz"]
PROMPTS = ["Which?", "A longer question, which goes on for more than a block of the trie. Which?", "Which?"]
TOKENIZER = tiny.tiny_tokenizer()


def assert_equal_to_plain(found, model, prompts, labels):
    for ours, prompt in zip(found, prompts, strict=True):
        theirs = plain.choice_probabilities(model, TOKENIZER, prompt, labels)
        assert list(ours) == labels and max(theirs.values()) < 0.9
        assert ours == pytest.approx(theirs, rel=1e-4, abs=0)


@pytest.fixture
def passes(monkeypatch):
    """The tokens of each packed forward pass that scores anything."""
    seen, collate = [], forward.collate_packed

    def recording(*arguments, **keywords):
        row = collate(*arguments, **keywords)
        seen.extend([row.input_ids.numel()] * keywords["as_trie"])
        return row

    monkeypatch.setattr(forward, "collate_packed", recording)
    return seen


@pytest.mark.parametrize(
    "family",
    sweep(
        ["llama", "hybrid", "gemma2", "mistral", "gpt2", "falcon_alibi", "gpt_oss", "qwen3_moe"],
        ["llama", "hybrid"],
    ),
)
def test_the_probabilities_are_those_of_one_plain_pass_for_each_choice(family, tmp_path, capsys):
    model = save_family(tmp_path, family)
    rows = [{"prompt": it} for it in PROMPTS]
    found = qlora_dist.generate(
        base_model=model, dataset=rows, choices=LABELS, quantization="none", dtype="float32"
    )
    assert_equal_to_plain(
        [it.probabilities for it in found], plain.load_base(model, quantization="none"), PROMPTS, LABELS
    )
    assert all(it.answer == max(LABELS, key=it.probabilities.get) for it in found)


def test_so_are_they_without_the_fast_path(llama, tmp_path):
    rows = [{"prompt": it, "completion": "ace"} for it in PROMPTS]
    flags = {"base_model": llama, "dtype": "float32", "cache_dir": tmp_path, "predictions": tmp_path / "out"}
    qlora_dist.evaluate(dataset=rows, choices=LABELS, fast_path=False, **flags)
    found = [json.loads(it)["probabilities_given"] for it in (tmp_path / "out").read_text().splitlines()]
    assert_equal_to_plain(found, plain.load_base(llama), PROMPTS, LABELS)


def test_the_smallest_micro_batch_still_computes_a_prompt_and_each_shared_token_once(llama, tmp_path, passes):
    rows = [{"prompt": PROMPTS[1], "completion": "ace"}]
    flags = {"base_model": llama, "dtype": "float32", "cache_dir": tmp_path, "per_device_batch_size": 1}
    qlora_dist.evaluate(dataset=rows, choices=LABELS[:12], **flags)
    prompt = TOKENIZER.apply_chat_template(
        [{"role": "user", "content": PROMPTS[1]}], add_generation_prompt=True
    )
    assert passes == [len(prompt["input_ids"]) + 2 + 4 + 12]


def test_choices_that_fill_several_passes_share_the_prompt_in_each(llama, tmp_path, passes):
    labels = [f"{number:02}{'-' * 28}" for number in reversed(range(100))]
    flags = {"base_model": llama, "dtype": "float32", "cache_dir": tmp_path, "predictions": tmp_path / "out"}
    rows = [{"prompt": "Which?", "completion": labels[0]}]
    qlora_dist.evaluate(dataset=rows, choices=labels, per_device_batch_size=1, **flags)
    assert len(passes) == 2 and max(passes) <= 2 * 1024  # Twice a micro-batch of training.
    assert_equal_to_plain(
        [json.loads((tmp_path / "out").read_text())["probabilities_given"]],
        plain.load_base(llama),
        ["Which?"],
        labels,
    )


def test_a_prompt_that_leaves_no_room_for_a_choice_is_refused(llama):
    with pytest.raises(InputError, match=r"Prompt 1: With a choice it has 5\d\d tokens"):
        qlora_dist.generate(base_model=llama, prompt="a" * 480, choices=["b", "c" * 40])


@pytest.mark.parametrize("family", sweep(["qwen2_5_vl", "gemma3", "idefics3"], ["qwen2_5_vl"]))
def test_choices_follow_images(family, seeing, image_index):  # noqa: F811
    model, labels = seeing(family)["base_model"], ["Dots.", "Dogs.", "None."]
    rows = with_pixels.HELD_OUT
    found = qlora_dist.generate(
        base_model=model,
        dataset=image_index / "eval.jsonl",
        choices=labels,
        quantization="none",
        dtype="float32",
    )
    reference = with_pixels.load_model(model, family)
    for ours, row in zip(found, rows, strict=True):
        answered = [
            {"messages": [row["messages"][0], with_pixels.row("", it)["messages"][1]]} for it in labels
        ]
        with torch.no_grad():
            scores = [
                with_pixels.answer_log_prob(reference, *it)
                for it in with_pixels.encode(model, family, answered, image_index)
            ]
        assert list(ours.probabilities.values()) == pytest.approx(
            torch.stack(scores).softmax(0).tolist(), rel=1e-4
        )
