"""Preference data as people have it gives the tokens that sft would supervise of each answer."""

import csv
import datetime
import json

import pytest

from qlora_dist import InputError
from qlora_dist.config.parser import settings_from_keywords
from qlora_dist.data.prepare import prepare_data
from qlora_dist.data.summary import dataset_warnings, decode_supervised_spans
from tests import tiny
from tests.data.runs import advised
from tests.ranks import command

TOKENIZER = tiny.tiny_tokenizer()


def said(*texts, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[place % 2], text), strict=True)) for place, text in enumerate(texts)]


def answer(text):
    return said("", text)[1:]


def shared(*texts):
    return said(*texts, keys=("from", "value"), roles=("human", "gpt"))


@pytest.fixture
def prepare(tmp_path):
    def prepare(rows, objective="dpo", **flags):
        path = rows if isinstance(rows, str) else tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        given = {
            "base_model": "-",
            "dataset": path,
            "cache_dir": tmp_path / "cache",
            "objective": objective,
            **flags,
        }
        return prepare_data(
            settings_from_keywords(given).settings.data,
            TOKENIZER,
            context_length=512,
            vocab_size=272,
            start_date=datetime.date(2026, 1, 1),
            show_progress=False,
            objective=objective,
        )

    return prepare


def shown(data):
    return [
        "".join(
            f"[{text}]" if is_learned else text
            for text, is_learned in decode_supervised_spans(data.train[index], TOKENIZER)
        )
        for index in range(len(data.train))
    ]


def chat(*turns):
    earlier = "".join(f"<|im_start|>{it['role']}\n{it['content']}<|im_end|>\n" for it in said(*turns[:-1]))
    return f"{earlier}<|im_start|>assistant\n[{turns[-1]}<|im_end|>]\n"


ONE_TURN = {
    "text": {"prompt": "Q", "chosen": "good", "rejected": "bad"},
    "messages": {"prompt": said("Q"), "chosen": answer("good"), "rejected": answer("bad")},
    "implicit": {"chosen": said("Q", "good"), "rejected": said("Q", "bad")},
    "ms-swift's whole conversations": {"messages": said("Q", "good"), "rejected_messages": said("Q", "bad")},
    "whole answers after messages": {
        "prompt": said("Q"),
        "chosen": said("Q", "good"),
        "rejected": said("Q", "bad"),
    },
    "UltraFeedback": {
        "prompt": "Q",
        "prompt_id": "f0",
        "chosen": said("Q", "good"),
        "rejected": said("Q", "bad"),
        "messages": said("Q", "good"),
        "score_chosen": 8.0,
        "score_rejected": 3.0,
    },
    "LLaMA-Factory, Alpaca": {"instruction": "Q", "input": "", "chosen": "good", "rejected": "bad"},
    "LLaMA-Factory, ShareGPT": {
        "conversations": shared("Q"),
        "chosen": shared("", "good")[1],
        "rejected": shared("", "bad")[1],
    },
    "OpenAI": {
        "input": {"messages": said("Q"), "tools": [], "parallel_tool_calls": True},
        "preferred_output": answer("good"),
        "non_preferred_output": answer("bad"),
    },
    "ms-swift": {"messages": said("Q", "good"), "rejected_response": "bad"},
    "a prompt that has the chosen answer": {
        "messages": said("Q", "good"),
        "chosen": "good",
        "rejected": "bad",
    },
    "Orca": {"system": "", "Question": "Q", "Chosen": "good", "Rejected": "bad"},
}


@pytest.mark.parametrize("objective", ["dpo", "kto"])
@pytest.mark.parametrize("form", ONE_TURN)
def test_each_form_of_a_pair(prepare, form, objective):
    data = prepare([ONE_TURN[form]], objective)
    assert shown(data) == [chat("Q", "good"), chat("Q", "bad")]
    assert data.train.is_bad.tolist() == [False, True] and data.train.has_pairs == (objective == "dpo")
    assert list(dataset_warnings(data.summary, for_training=False)) == []
    prompt = data.prompt_format.encode_prompt(TOKENIZER, ONE_TURN[form])
    assert chat("Q", "good").startswith(TOKENIZER.decode(prompt) + "[")


def test_earlier_answers_are_only_context(prepare):
    row = {"prompt": "Q", "chosen": said("Q", "A", "More", "good"), "rejected": said("Q", "A", "More", "bad")}
    assert shown(prepare([row])) == [chat("Q", "A", "More", "good"), chat("Q", "A", "More", "bad")]
    history = {"instruction": "More", "input": "", "history": [["Q", "A"]]}
    assert shown(prepare([history | {"chosen": "good", "rejected": "bad"}])) == shown(prepare([row]))
    assert shown(prepare([history | {"output": "bad", "kto_tag": False}], "kto")) == [
        chat("Q", "A", "More", "bad")
    ]
    labelled = prepare([{"messages": row["rejected"], "kto_tag": False}], "kto")
    assert shown(labelled) == [chat("Q", "A", "More", "bad")] and labelled.train.is_bad.all()


@pytest.mark.parametrize(
    ("start", "chosen", "rejected"),
    [
        ("The sky is", " black", " blue"),
        ("\n\nHuman: Hi\n\nAssistant:", " I can", " I won't"),
        ("天空是", "蓝色", "绿色"),
    ],
)
def test_two_whole_texts_part_before_their_answers(prepare, start, chosen, rejected):
    data = prepare([{"chosen": start + chosen, "rejected": start + rejected}])
    assert shown(data) == [f"{start}[{it}<|im_end|>]" for it in (chosen, rejected)]


def test_a_table_with_other_names_and_messages_in_its_cells(prepare, tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([["Good", "Worse"], [json.dumps(said("Q", it)) for it in ("good", "bad")]])
    data = prepare(str(tmp_path / "rows.csv"), chosen_column="Good", rejected_column="worse")
    assert shown(data) == [chat("Q", "good"), chat("Q", "bad")]


def test_an_answer_may_equal_its_prompt(prepare):
    answers = {"chosen": "He goes.", "rejected": "He go."}
    assert shown(prepare([{"prompt": "He go.", **answers}]))[1] == chat("He go.", "He go.")
    assert shown(prepare([{"instruction": "Fix", "input": "He go.", **answers}]))[1] == chat(
        "Fix\n\nHe go.", "He go."
    )


def test_what_may_be_misread_is_refused_with_flags_that_work(prepare):
    prompt = "Human: What is it? Assistant:"
    row = {
        "prompt": prompt,
        "chosen": f"{prompt} good",
        "rejected": f"{prompt} bad",
        "reasoning": "The first is kinder.",
    }
    with pytest.raises(InputError, match="reasoning of the pair") as refusal:
        prepare([row])
    [repeated] = dataset_warnings(prepare([row], **advised(refusal.value)[-1]).summary, for_training=False)
    assert "repeat the prompt" in repeated

    row = {"problem": "Q", "chosen": "It is good", "rejected": "It is bad"}
    with pytest.raises(InputError, match="--prompt_column problem\n"):
        prepare([row])
    assert shown(prepare([row], prompt_column="problem"))[1] == chat("Q", "It is bad")
    assert (
        shown(prepare([row], prompt_template="{problem}\\n\\n{completion}"))[1]
        == "Q\n\n[It is bad<|im_end|>]"
    )


def test_a_pairs_inputs_are_in_the_prompt_of_both_sides(prepare):
    both = [chat("C\n\nQ", "good"), chat("C\n\nQ", "bad")]
    texts = {"chosen": "good", "rejected": "bad"}
    assert shown(prepare([{"context": "C", "question": "Q", **texts}])) == both
    assert (
        shown(prepare([{"passage": "C", "chosen": said("Q", "good"), "rejected": said("Q", "bad")}])) == both
    )
    assert shown(prepare([{"ask": "Q", "notes": "C", **texts}], prompt_column=["notes", "ask"])) == both
    labelled = [
        {"context": "C", "prompt": "Q", "completion": it, "label": it == "good"} for it in texts.values()
    ]
    assert shown(prepare(labelled, "kto")) == both


def test_token_ids_are_taken_as_they_are(prepare):
    data = prepare([{"prompt_ids": [5, 6], "chosen_ids": [7], "rejected_ids": [8, 9]}])
    assert [data.train[side].labels.tolist() for side in (0, 1)] == [[-100, -100, 7], [-100, -100, 8, 9]]


@pytest.mark.parametrize(
    ("label", "is_bad"), [(True, False), (0, True), ("FALSE", True), ("good", False), (-1, True)]
)
def test_each_spelling_of_a_label(prepare, label, is_bad):
    data = prepare([{"prompt": "Q", "completion": "A", "label": label}], "kto")
    assert shown(data) == [chat("Q", "A")] and data.train.is_bad.tolist() == [is_bad]
    assert "only one class" in next(dataset_warnings(data.summary))


def test_a_flipped_label_is_other_data(prepare):
    rows = [[{"prompt": "Q", "completion": "A", "label": label}] for label in (True, False)]
    assert len({prepare(it, "kto").fingerprint for it in rows}) == 2


def test_cutting_keeps_a_pair_whole_and_different(prepare):
    rows = [
        {"prompt": "Q", "chosen": "a" * 30, "rejected": "b"},
        {"prompt": "Q", "chosen": "a" * 30 + "x", "rejected": "a" * 30 + "y"},
        {"prompt": "Q" * 30, "chosen": "a", "rejected": "b"},
        {"prompt": "Q", "chosen": "a", "rejected": ""},
        {"prompt": "Q", "chosen": "c", "rejected": "d"},
    ]
    data = prepare(rows, max_length=10, prompt_template="raw", overlong="truncate")
    assert shown(data) == ["Q[aaaaaaaaa]", "Q[b<|im_end|>]", "Q[c<|im_end|>]", "Q[d<|im_end|>]"]
    counts = (
        "truncated",
        "dropped_difference_cut_away",
        "dropped_answer_cut_away",
        "dropped_nothing_to_learn",
    )
    assert [data.summary[name] for name in counts] == [1, 1, 1, 1]
    assert len(prepare(rows, max_length=10, prompt_template="raw", overlong="drop").train) == 2
    whole = prepare(rows + rows[-1:] * 10, max_length=10, prompt_template="raw")
    assert shown(whole) == ["Q[c<|im_end|>]", "Q[d<|im_end|>]"] * 11
    with pytest.raises(InputError, match="in 3 of 5 rows an answer ends beyond --max_length"):
        prepare(rows, max_length=10, prompt_template="raw")


def test_holding_out_and_weights_part_no_pair(prepare, tmp_path):
    path = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(20))
    data = prepare(path, dataset={"path": path, "weight": 1.5}, eval_fraction=0.2)
    for store, count in ((data.train, 24), (data.eval, 4)):
        assert store.is_bad.tolist() == store.continues.tolist() == [False, True] * count
        assert (store.origins[::2] == store.origins[1::2]).all()


def test_warnings_of_identical_answers_and_length(prepare):
    rows = [
        {"prompt": f"Q{it}", "chosen": "long answer", "rejected": "no", "context": "A passage."}
        for it in range(9)
    ]
    rows.append({"prompt": "Q", "chosen": "same", "rejected": "same"})
    identical, length = dataset_warnings(prepare(rows).summary, for_training=False)
    assert "In 1 pairs" in identical
    assert "the longer one in 90% of the pairs" in length


@pytest.mark.parametrize(
    ("rows", "objective", "flags", "message"),
    [
        ([{"prompt": "Q", "completion": "A"}], "dpo", {}, "for answers alone, sft"),
        ([{"prompt": "Q", "completion": "A"}], "kto", {}, "--label_column"),
        ([{"prompt": "Q", "completion": "A", "label": 3}], "kto", {}, "line 1: The column 'label' is 3"),
        ([{"prompt": "Q", "chosen": "A", "rejected": None}], "dpo", {}, "'rejected' is null"),
        (
            [{"prompt": "Q", "chosen": answer("A"), "rejected": [{"role": "x", "content": "B"}]}],
            "dpo",
            {},
            "role",
        ),
        ([{"chosen": said("Q", "A"), "rejected": said("R", "B")}], "dpo", {}, "Give both the same prompt"),
        ([{"chosen": "A", "rejected": "B"}], "dpo", {}, "don't start alike"),
        ([ONE_TURN["text"]], "dpo", {"chosen_column": "best"}, "--chosen_column best fits no column"),
        ([{"prompt": None, "chosen": "It is 4", "rejected": "It is 5"}], "dpo", {}, "'prompt' is null"),
        ([{"prompt": said("Q", "A"), "chosen": "B", "rejected": "C"}], "dpo", {}, "ends in an answer"),
        ([ONE_TURN["text"]], "sft", {}, "run dpo or kto"),
        ([], "sft", {"beta": 0.1}, "--beta is for dpo and kto"),
        ([], "dpo", {"packing": True}, "--packing is for sft"),
        ([], "dpo", {"desirable_weight": 2}, "--desirable_weight is for kto"),
        ([], "dpo", {"loss_type": "discopop"}, "discopop is in TRL, but not here"),
        ([], "kto", {"loss_type": "ipo"}, "ipo is dpo's"),
        ([], "dpo", {"label_smoothing": 0.1}, "Use --loss_type robust"),
        ([], "dpo", {"loss_type": "sigmoid,sft", "loss_weights": [1]}, "for each of"),
        ([], "kto", {"overlong": "split"}, "part an answer from its prompt"),
    ],
)
def test_what_is_refused(prepare, rows, objective, flags, message):
    with pytest.raises(InputError, match=message):
        prepare(rows, objective, **flags)


@pytest.mark.slow
def test_inspect_shows_both_answers(llama, tmp_path):
    flags = {
        "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", [ONE_TURN["UltraFeedback"]]),
        "cache_dir": tmp_path,
    }
    text = command("inspect", base_model=llama, objective="dpo", limit=1, **flags).succeeded().stdout
    assert all(
        part in text for part in ("Pair 1, chosen", "⟦good<|im_end|>⟧", "Pair 1, rejected", "⟦bad<|im_end|>⟧")
    )


def test_the_rejected_side_may_have_its_own_system_prompt(prepare):
    row = {**ONE_TURN["text"], "system": "Be kind.", "rejected_system": "Be rude."}
    chosen, rejected = shown(prepare([row]))
    assert "Be kind." in chosen and "Be rude." in rejected and "Be kind." not in rejected


def test_nested_pairs_are_refused_with_their_record_path(prepare):
    rows = [{"id": 1, "pairs": [{"prompt": "q", "chosen": "a", "rejected": "b"}]}]
    with pytest.raises(InputError, match="give --record_path pairs"):
        prepare(rows)
    assert len(prepare(rows, record_path="pairs").train) == 2


@pytest.mark.parametrize("objective", ["dpo", "kto", "reward"])
def test_an_answer_that_is_one_message_survives_a_csv(prepare, tmp_path, objective):
    row = {"conversations": shared("Why?"), "chosen": shared("", "So.")[1], "rejected": shared("", "No.")[1]}
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, map(json.dumps, row.values())])
    assert prepare(str(tmp_path / "rows.csv"), objective).fingerprint == prepare([row], objective).fingerprint
