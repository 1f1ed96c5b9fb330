"""The pairs of a reward model: their tokens, their margins, raw UltraFeedback, and the flags that are refused."""

import pytest

from qlora_dist import InputError
from qlora_dist.config.parser import settings_from_keywords
from qlora_dist.data.summary import dataset_warnings
from tests import tiny
from tests.data.runs import TRL_TEMPLATES, Preparer
from tests.reward.plain import chat

ASPECTS = ("helpfulness", "honesty", "instruction_following", "truthfulness")


@pytest.fixture
def prepare(tmp_path):
    return Preparer(tmp_path, tiny.tiny_tokenizer())


def rated(response, overall, *ratings):
    annotations = {
        name: {"Rating": str(it), "Rationale": "Since."} for name, it in zip(ASPECTS, ratings, strict=False)
    }
    return {
        "annotations": annotations,
        "critique": "It could be better.",
        "custom_system_prompt": "Be helpful.",
        "model": "gpt-4",
        "principle": "helpfulness",
        "response": response,
    } | ({} if overall is None else {"overall_score": overall})


def feedback(instruction, *completions):
    return {
        "source": "evol_instruct",
        "instruction": instruction,
        "models": ["gpt-4"] * len(completions),
        "completions": list(completions),
        "correct_answers": ["None"],
        "incorrect_answers": ["None"],
    }


@pytest.mark.parametrize("objective", ["reward", "dpo"])
def test_raw_ultrafeedback_gives_each_rows_best_and_worst(prepare, objective):
    rows = [
        feedback(
            "one", rated("mid", 7.0, 5), rated("best", 8.5, 1), rated("", 1.0, 1), rated("worst", 3.0, 5)
        ),
        feedback("tie broken", rated("low", 7, 2, "N/A"), rated("high", 7, 4, 3)),
        feedback(
            "first release", rated("low", None, 2, 3), rated("unrated", None, "N/A"), rated("high", None, 5)
        ),
        feedback("tied", rated("a", 5, 3), rated("b", 5, 3)),
        feedback("no completions"),
    ]
    data = prepare(rows, objective=objective)
    answers = [prepare.answers(it)[0].removesuffix("<|im_end|>") for it in data.train]
    assert answers == ["best", "worst", "high", "low", "high", "low"]
    assert prepare.show(data.train)[0].startswith("<|im_start|>user\none<|im_end|>")
    assert any("no completion is rated above another: 2." in it for it in dataset_warnings(data.summary))
    assert "has a rating" in prepare.refusal([feedback("q", rated("a", None))], objective=objective).cause
    assert "no row rates" in prepare.refusal(rows[3:], objective=objective).cause


def test_margins_are_read_from_any_table_and_make_other_data(prepare):
    table = prepare.write("pairs.csv", "prompt,chosen,rejected,margin\nq,a,b,0.5\nr,a,b,\ns,a,b,-2\n")
    data = prepare(table, objective="reward")
    assert data.train.margins[::2].tolist() == [0.5, 0, -2]
    without = prepare(table, objective="reward", ignore_columns="margin")
    assert not without.train.margins.any() and without.fingerprint != data.fingerprint
    for value in ("wide", "nan"):
        row = {"prompt": "q", "chosen": "a", "rejected": "b", "margin": value}
        assert "is no margin" in prepare.refusal([row], objective="reward").cause


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "deepseekv3", "gemma3", "llama3", "phi3"])
def test_the_tokens_are_those_of_apply_chat_template(tmp_path, name):
    """Also where a template opens an answer otherwise when it asks for one."""
    tokenizer = tiny.tiny_tokenizer()
    tokenizer.bos_token, tokenizer.chat_template = (
        "<|endoftext|>",
        (TRL_TEMPLATES / f"{name}.jinja").read_text(),
    )
    ends = ["<｜end▁of▁sentence｜>", "<end_of_turn>", "<|eot_id|>", "<|end|>"]  # noqa: RUF001
    tokenizer.add_tokens(ends, special_tokens=True)
    tokenizer.add_tokens(["\nYes"])  # It spans the start of an answer.
    pair = {
        side: [*chat("Hi", "Hello"), *chat("Well?", text)]
        for side, text in (("chosen", "Yes"), ("rejected", "No"))
    }
    data = Preparer(tmp_path, tokenizer)([pair], objective="reward")
    expected = [tokenizer.apply_chat_template(it)["input_ids"] for it in pair.values()]
    assert [it.input_ids.tolist() for it in data.train] == expected


def test_a_pair_is_dropped_unless_all_of_it_fits_and_trls_ids_are_read(prepare):
    rows = [{"prompt": "q", "chosen": text, "rejected": "b"} for text in ["a"] * 9 + ["aa"]]
    longest = prepare(rows, objective="reward").max_length
    assert len(prepare(rows, objective="reward", max_length=longest - 1).train) == 18
    ids = prepare([{"chosen_ids": [5, 6, 7], "rejected_ids": [5, 8], "margin": 1}], objective="reward").train
    assert [it.input_ids.tolist() for it in ids] == [[5, 6, 7], [5, 8]] and ids.margins[0] == 1


@pytest.mark.parametrize(
    "flags",
    [
        {"beta": 0.1},
        {"loss_type": "sigmoid"},
        {"packing": True},
        {"neftune_noise_alpha": 5},
        {"completion_only": False},
        {"eval_metric": "chrf"},
        {"train_vision": True},
        {"reward_funcs": "chrf"},
        {"center_rewards_coefficient": -1},
        {"center_rewards_coefficient": 0.01, "objective": "dpo"},
    ],
    ids=lambda flags: next(iter(flags)),
)
def test_a_flag_without_a_meaning_is_refused_by_name(flags):
    with pytest.raises(InputError, match=f"--{next(iter(flags))}"):
        settings_from_keywords({"base_model": "-", "dataset": "-", "objective": "reward"} | flags)
