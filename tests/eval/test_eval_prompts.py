"""The prompt and the expected answer of each shape of row."""

import datetime

import pytest

from qlora_dist import InputError
from qlora_dist.config.data import DataSettings
from qlora_dist.data.prepare import prepare_data
from qlora_dist.eval.prompts import read_eval_prompts
from tests import tiny

TOKENIZER = tiny.tiny_tokenizer()
TURNS = [
    {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 3, "QARBS", strict=False)
]
MARKERS = {"response_template": "Bot:", "instruction_template": "Me:"}


def prepare(folder, rows, **flags):
    settings = DataSettings(
        dataset=tiny.write_jsonl(folder / "rows.jsonl", rows), cache_dir=str(folder), **flags
    )
    return prepare_data(
        settings,
        TOKENIZER,
        context_length=512,
        vocab_size=272,
        start_date=datetime.date.today(),
        show_progress=False,
    )


@pytest.mark.parametrize(
    ("row", "flags", "prompt", "expected"),
    [
        (
            {"messages": TURNS},
            {},
            TOKENIZER.apply_chat_template(TURNS[:3], tokenize=False, add_generation_prompt=True),
            "B",
        ),
        (
            {"prompt": "Q", "completion": "long"},
            {"prompt_template": "raw", "max_length": 3, "overlong": "truncate", "completion_only": False},
            "Q",
            "long",
        ),
        ({"prompt": "Q", "completion": "A"}, {"prompt_template": "{prompt}: {completion}\n###"}, "Q: ", "A"),
        ({"text": "Me: Q\nBot: A\nMe: R\nBot: B"}, MARKERS, "Me: Q\nBot: A\nMe: R\nBot:", " B"),
        ({"input_ids": TOKENIZER.encode("QA"), "completion_mask": [0, 1]}, {}, "Q", "A"),
    ],
)
def test_a_row_asks_for_its_last_answer_uncut(tmp_path, row, flags, prompt, expected):
    data = prepare(tmp_path, [row], **flags)
    [question] = read_eval_prompts(data, data.train, TOKENIZER)
    assert (TOKENIZER.decode(question.prompt), question.expected, question.row) == (prompt, expected, row)


def test_held_out_rows_of_a_mix_are_found_again(tmp_path):
    sources = [
        tiny.write_jsonl(tmp_path / f"{seed}.jsonl", [{"text": None}, *tiny.sums(10, seed)])
        for seed in (1, 2)
    ]
    settings = DataSettings(dataset=sources, cache_dir=str(tmp_path), eval_fraction=0.3, bad_rows="drop")
    data = prepare_data(
        settings,
        TOKENIZER,
        context_length=512,
        vocab_size=272,
        start_date=datetime.date.today(),
        show_progress=False,
    )
    questions = read_eval_prompts(data, data.eval, TOKENIZER)
    texts = [f"{TOKENIZER.decode(it.prompt)}{it.row['completion']}<|im_end|>\n" for it in questions]
    assert texts == [TOKENIZER.decode(data.eval[index].input_ids) for index in range(6)]


def test_plain_text_has_no_answers_and_an_open_turn_is_not_dropped(tmp_path):
    data = prepare(tmp_path, [{"text": "Me: Q\nBot: A"}])
    with pytest.raises(InputError, match="--response_template"):
        read_eval_prompts(data, data.train, TOKENIZER)
    marked = prepare(tmp_path, [{"text": "Me: Q\nBot: A"}], **MARKERS).prompt_format
    ids = marked.encode_prompt(TOKENIZER, {"text": "Me: Q\nBot: A\nMe: R"})
    assert TOKENIZER.decode(ids) == "Me: Q\nBot: A\nMe: R\nBot:"
