"""What the data marks as bad, or as not to be learned, is never learned."""

import pytest

from qlora_dist.errors import InputError
from qlora_dist.tools.generate.command import GeneratedAnswer
from tests.data.runs import advised, assistant, user

GOOD = {"prompt": "q", "completion": "good"}
BAD = {"prompt": "q", "completion": "bad"}


def learned(prepare, rows, **flags):
    answers = (answer for it in prepare(rows, **flags).train for answer in prepare.answers(it))
    return [answer.removesuffix("<|im_end|>") for answer in answers]


def two_turns(**marks):
    return [{"messages": [user("q"), assistant("a", **marks), user("r"), assistant("b")]}]


@pytest.mark.parametrize("completion_only", [None, False])
def test_each_mark_against_learning_is_as_weight_0(prepare, completion_only):
    marks = [{name: False} for name in ("train", "training", "loss", "trainable", "label")]
    marks += [{"loss_weight": 0}, {"loss_mask": 0}, {"masked": True}, {"Train": "false"}, {"lossWeight": 0.0}]
    marks += [{"train": True, "masked": True}]
    rows = [row for mark in marks for row in two_turns(**mark)]
    expected = prepare.marked(two_turns(weight=0), completion_only=completion_only)
    assert prepare.marked(rows, completion_only=completion_only) == expected * len(marks)


def test_marks_for_learning_change_nothing(prepare):
    data = prepare(two_turns(train=True, masked=False, loss_weight=1))
    assert data.fingerprint == prepare(two_turns()).fingerprint
    assert data.summary["sources"][0]["unread"] == []


def test_ignoring_a_column_called_weight_leaves_the_marks_on_messages(prepare):
    rows = [{**two_turns(weight=0)[0], "weight": 2.5}]
    assert learned(prepare, rows, ignore_columns="weight") == ["b"]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (assistant("a", loss_weight=0.5), "loss_weight 0.5"),
        (assistant("a", train_detail=[{"begin_offset": 0, "end_offset": 1, "train": False}]), "train_detail"),
        (assistant([{"type": "text", "text": "a", "train": False}]), "one of its parts"),
    ],
)
def test_a_mark_that_cannot_be_obeyed_is_refused(prepare, message, cause):
    with pytest.raises(InputError, match=cause):
        prepare([{"messages": [user("q"), message]}])


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("label", "TRUE", "FALSE"),
        ("desirable", 1, 0),
        ("undesirable", "no", "yes"),
        ("label", "desirable", "undesirable"),
        ("kto_tag", True, False),
        ("rejected", False, True),
        ("train", True, False),
        ("train", "Yes", "No"),
        ("weight", 1, 0),
    ],
)
def test_rows_marked_bad_are_dropped_with_a_warning(prepare, caplog, column, good, bad):
    rows = [{**GOOD, column: good}, {**BAD, column: bad}]
    assert learned(prepare, rows) == ["good"]
    assert f"the column {column!r} marks them as bad, or as not to be learned: 1." in caplog.text
    assert learned(prepare, rows, ignore_columns=column) == ["good", "bad"]


@pytest.mark.parametrize("number", [int, str])
def test_a_label_of_0_or_1_is_refused_since_1_may_be_the_bad_one(prepare, number):
    def rows(column):
        return [
            {**row, column: number(int(row is BAD))} for row in (GOOD, BAD, {**GOOD, "completion": "fine"})
        ]

    refusal = prepare.refusal(rows("label"))
    assert "`undesirable` if that is bad" in refusal.fix
    assert learned(prepare, rows("undesirable")) == ["good", "fine"]
    assert (
        "q\n\nbad<|im_end|>\n<|im_start|>assistant\n«1"
        in prepare.marked(rows("label"), **advised(refusal)[0])[1]
    )
    assert learned(prepare, rows("label"), rules=2) == ["bad"]


def test_a_label_counts_in_a_conversation_and_in_a_late_row(prepare):
    rows = [{"messages": [user("q"), assistant("good")]}] * 40
    rows.append({"messages": [user("q"), assistant("bad")], "label": False})
    assert set(learned(prepare, rows)) == {"good"}
    with pytest.raises(InputError, match=r"No example .* \['label'\] mark 1 rows as bad"):
        prepare(rows[-1:])


def test_a_label_that_numbers_classes_drops_nothing(prepare):
    rows = [{"prompt": f"q{n}", "completion": ("sad", "glad")[n % 2], "label": n % 2} for n in range(4)]
    assert len(learned(prepare, rows)) == 4
    graded = [{"prompt": "q", "completion": f"a{n}", "label": n % 3 - 1} for n in range(6)]
    assert "['label']" in prepare.refusal(graded).cause
    assert len(learned(prepare, [{**GOOD, "label": 2}, {**BAD, "label": 0}])) == 2
    assert learned(prepare, [{"question": "q", "answer": "False.", "label": False}]) == ["False."]
    assert learned(prepare, [{"text": "abc", "label": False}]) == ["false"]
    assert learned(prepare, [{"text": "abc", "label": 0, "label_text": "sad"}]) == ["sad"]


@pytest.mark.parametrize(
    ("whole", "cut_off"),
    [
        ({"stopped": True}, {"stopped": False}),
        ({"stopped": "True"}, {"stopped": "False"}),
        ({"finish_reason": "stop"}, {"finish_reason": "length"}),
        ({"stopReason": "end_turn"}, {"stopReason": "max_tokens"}),
    ],
)
def test_an_answer_that_was_cut_off_is_not_learned(prepare, caplog, whole, cut_off):
    rows = [{"question": "q", "answer": "whole", **whole}, {"question": "r", "answer": "cut o", **cut_off}]
    assert learned(prepare, rows) == ["whole"]
    assert "marks them as cut off: 1." in caplog.text
    assert learned(prepare, rows, rules=2) == ["whole", "cut o"]


@pytest.mark.parametrize("row", [{"question": "q", "answer": "The true one."}, {"prompt": "q"}, {}])
def test_what_generate_writes_is_read_with_no_flag(prepare, row):
    prompt = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    rows = [GeneratedAnswer(prompt, text, text == "whole", row).to_json() for text in ("whole", "cut o")]
    assert [it.rstrip() for it in prepare.marked(rows)] == [f"{prompt}«whole<|im_end|>»"]


def sharegpt(role, text):
    return {"from": role, "value": text}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "good", "rejected": "bad"},
        {"text": "q", "chosen": "good", "rejected": "bad"},
        {"prompt": "q", "completion": "bad", "chosen": "good", "rejected": "bad"},
        {"prompt": "q", "chosen": [user("q"), assistant("good")], "rejected": [user("q"), assistant("bad")]},
        {
            "conversations": [sharegpt("human", "p"), sharegpt("gpt", "context"), sharegpt("human", "q")],
            "chosen": sharegpt("gpt", "good"),
            "rejected": sharegpt("gpt", "bad"),
        },
    ],
)
def test_pairs_are_refused_with_flags_that_learn_the_chosen_answer(prepare, row):
    with pytest.raises(InputError, match="preference pairs") as refusal:
        prepare([row])
    prompt = next(iter(row))
    assert f"--prompt_column {prompt} --completion_column chosen" in refusal.value.fix
    (text,) = prepare.marked([row], prompt_column=prompt, completion_column="chosen")
    assert text.endswith("q<|im_end|>\n<|im_start|>assistant\n«good<|im_end|>»\n")
    assert (text.count("«"), text.count("\nq<")) == (1, 1)


def test_the_advice_for_openais_pairs_learns_the_preferred_answer(prepare):
    sides = {"preferred_output": [assistant("good")], "non_preferred_output": [assistant("bad")]}
    rows = [{"input": {"messages": [user("q")], "tools": []}, **sides}]
    with pytest.raises(InputError, match="--prompt_column input --completion_column preferred_output"):
        prepare(rows)
    assert learned(prepare, rows, prompt_column="input", completion_column="preferred_output") == ["good"]


def test_pairs_whose_messages_are_the_chosen_side_are_learned(prepare):
    chosen, rejected = ([user("q"), assistant(text)] for text in ("good", "bad"))
    row = {"prompt": "q", "messages": chosen, "chosen": chosen, "rejected": rejected}
    assert learned(prepare, [row]) == ["good"]
    with pytest.raises(InputError, match="ends in the rejected one"):
        prepare([{**row, "messages": rejected}])


def test_a_loss_mask_beside_token_ids_is_obeyed(prepare):
    example = prepare([{"input_ids": [5, 6, 7], "loss_mask": [0, 0, 1]}]).train[0]
    assert example.labels.tolist() == [-100, -100, 7]
