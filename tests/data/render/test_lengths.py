import pytest

from qlora_dist.errors import InputError

ROWS = [
    {"prompt": "ab", "completion": "c"},
    {"prompt": "abc", "completion": "defgh"},
    {"prompt": "abcdefg", "completion": "h"},
]


@pytest.mark.parametrize(
    ("overlong", "expected", "counts"),
    [
        (None, ["abc«de»"], {"truncated": 1, "dropped_answer_cut_away": 1, "cut_supervised_tokens": 4 + 2}),
        ("drop", [], {"dropped_overlong": 2, "cut_supervised_tokens": 6 + 2, "cut_tokens": 18}),
        # Nothing predicts the first token of a piece, so "f" counts as lost.
        (
            "split",
            ["abc«de»", "«fgh<|im_end|>»", "fg«h<|im_end|>»"],
            {"split": 2, "cut_supervised_tokens": 1},
        ),
    ],
)
def test_overlong_examples_are_counted_on_every_start(prepare, caplog, overlong, expected, counts):
    for _ in range(2):
        caplog.clear()
        data = prepare(ROWS, prompt_template="raw", max_length=5, overlong=overlong)
        assert prepare.show(data.train) == ["ab«c<|im_end|>»", *expected]
        assert {key: data.summary[key] for key in counts} == counts
        assert "2 of 3 rows are longer than 5 tokens" in caplog.text


def test_plain_text_is_split_at_the_context_length(prepare):
    data = prepare([{"text": "abcdefghi"}], context_length=4)
    assert prepare.show(data.train) == ["«abcd»", "«efgh»", "«i<|im_end|>»"]
    assert (data.max_length, data.train.supervised.tolist()) == (4, [3, 3, 1])


def test_the_default_length_is_the_longest_example_held_out_ones_included(prepare):
    held = prepare.write("held.jsonl", [{"text": "abcdef"}])
    assert prepare([{"text": "abc"}], eval_dataset=held, context_length=100).max_length == 7


def test_an_empty_answer_is_dropped_and_counted(prepare, caplog):
    data = prepare([*ROWS, {"prompt": "q", "completion": ""}])
    assert (len(data.train), data.summary["dropped_nothing_to_learn"]) == (3, 1)
    assert "nothing to learn: 1" in caplog.text


def test_refusals(prepare):
    with pytest.raises(InputError, match=r"(?s)answers beyond the length limit.*Raise --max_length"):
        prepare(ROWS, max_length=8)
    with pytest.raises(InputError, match="the model's context is 64"):
        prepare(ROWS, max_length=65, context_length=64)
