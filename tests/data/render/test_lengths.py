import pytest

from qlora_dist.errors import InputError
from tests.data.runs import assistant, user

ROWS = [
    {"prompt": "ab", "completion": "c"},
    {"prompt": "abc", "completion": "defgh"},
    {"prompt": "abcdefg", "completion": "h"},
]


@pytest.mark.parametrize(
    ("overlong", "expected", "counts"),
    [
        ("whole_answers", [], {"dropped_overlong": 2, "rows_losing_an_answer": 2}),
        (
            "truncate",
            ["abc«de»"],
            {"truncated": 1, "dropped_answer_cut_away": 1, "cut_supervised_tokens": 4 + 2},
        ),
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
    with pytest.raises(InputError, match=r"(?s)longer than the length limit.*Raise --max_length"):
        prepare(ROWS, max_length=8)
    with pytest.raises(InputError, match="the model's context is 64"):
        prepare(ROWS, max_length=65, context_length=64)


SHORT = {"messages": [user("q"), assistant("a")]}
LONG = {"messages": [user("q"), assistant("b"), user("r"), assistant("c" * 99)]}


@pytest.mark.parametrize("limit", [{"max_length": 64}, {"context_length": 64}])
@pytest.mark.parametrize("completion_only", [None, False])
def test_only_whole_answers_are_learned_and_earlier_turns_stay(prepare, limit, completion_only):
    alone = {"messages": LONG["messages"][2:]}
    data = prepare([*[SHORT] * 8, LONG, alone], **limit, completion_only=completion_only)
    assert len(data.train) == 9
    assert prepare.tokenizer.decode(data.train[8].input_ids) == (
        "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\nb<|im_end|>"
    )
    counts = ("rows_losing_an_answer", "cut_after_an_answer", "dropped_overlong", "truncated")
    assert [data.summary[it] for it in counts] == [2, 1, 1, 0]


def test_losing_the_answers_of_many_rows_takes_a_flag(prepare):
    rows = [SHORT, SHORT, LONG]
    with pytest.raises(
        InputError, match=r"(?s)in 1 of 3 rows.*--overlong whole_answers.*--overlong truncate"
    ):
        prepare(rows, max_length=64)
    assert prepare.answers(prepare(rows, max_length=64, overlong="whole_answers").train[2]) == ["b<|im_end|>"]
    assert prepare(rows, max_length=64, rules=2).summary["truncated"] == 1


def test_marked_text_and_labelled_ids_keep_whole_answers_and_other_ids_are_split(prepare):
    markers = {"response_template": "A:", "instruction_template": "Q:", "max_length": 12}
    texts = [{"text": "Q:1A:2"}] * 4 + [{"text": "Q:1A:2Q:3A:44444"}]
    assert prepare.marked(texts, **markers)[4:] == ["Q:1A:«2»"]
    labelled = {"input_ids": [5, 6, 7, 8, 9, 10], "completion_mask": [0, 1, 0, 1, 1, 1]}
    short = {"input_ids": [5, 6], "completion_mask": [0, 1]}
    assert prepare([short] * 4 + [labelled], max_length=5).train.lengths.tolist() == [2] * 5
    assert prepare([{"input_ids": list(range(5, 12))}], max_length=5).train.lengths.tolist() == [5, 2]


def test_a_source_most_of_whose_rows_teach_nothing_is_refused(prepare):
    rows = [{"text": "Q:1 A:2"}] * 2 + [{"text": "Q:1 Answer:2"}] * 8
    with pytest.raises(InputError, match="8 of 10 rows lack --response_template"):
        prepare(rows, response_template="A:")
    assert len(prepare(rows, response_template="A:", bad_rows="drop").train) == 2
    with pytest.raises(InputError, match="8 of 11 rows have no answer"):
        prepare([*ROWS, *[{"prompt": "q", "completion": ""}] * 8])
