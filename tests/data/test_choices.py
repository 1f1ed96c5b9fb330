"""--choices in the data: its value, the labels that it finds, their tokens, and the held-out split."""

from collections import Counter

import pytest

from qlora_dist.config.parser import parse_settings, settings_from_keywords
from qlora_dist.data.cache import IGNORE_LABEL
from qlora_dist.data.summary import dataset_warnings, format_data_summary
from qlora_dist.errors import InputError
from qlora_dist.eval.prompts import read_eval_prompts
from tests.data.runs import Preparer, assistant, llama_like_tokenizer, trl_template, user

NAMED = ["--base_model", "m", "--dataset", "d"]


def tickets(**counts):
    """Sorted by label."""
    labels = [label for label, count in counts.items() for _ in range(count)]
    return [{"text": f"Ticket {number}.", "category": label} for number, label in enumerate(labels)]


def warnings(data):
    return "\n".join(dataset_warnings(data.summary))


def learned(prepare, store):
    return Counter(prepare.answers(it)[-1].removesuffix("<|im_end|>") for it in store)


def test_each_answer_stays_as_typed(tmp_path):
    def parsed(*words):
        return parse_settings([*NAMED, *words], command="sft", description="").settings

    typed = ["yes", "no", "007", "null", "1.50"]
    (tmp_path / "run.yaml").write_text("choices: [yes, no, 007, null, 1.50]")
    for words in ("[yes, no, 007, null, 1.50]", "yes,no, 007,null,1.50"):
        assert parsed("--choices", words).data.choices == typed
    settings = parsed("--config", str(tmp_path / "run.yaml"))
    (tmp_path / "again.yaml").write_text(settings.to_yaml())
    assert parsed("--config", str(tmp_path / "again.yaml")).data.choices == settings.data.choices == typed
    assert list(settings.evaluation.metrics) == ["accuracy", "macro_f1"]
    given = settings_from_keywords({"base_model": "m", "dataset": "d", "choices": (0, 1, True, "a, b")})
    assert given.settings.data.choices == ["0", "1", "true", "a, b"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--choices", "[a]"], "two answers or more"),
        (["--choices", "a,,b"], "two answers or more"),
        (["--choices", "[a, [b]]"], "two answers or more"),
        (["--choices", "a,b,a"], "'a' twice"),
        (["--choices", "[a, b"], "double quotes"),
        (["--choices", "auto", "--objective", "dpo"], "is for sft"),
    ],
)
def test_a_value_that_makes_no_sense_is_refused(words, message):
    with pytest.raises(InputError, match=message):
        parse_settings([*NAMED, *words], command="sft", description="")


def test_each_label_gives_its_share_of_the_held_out_rows_and_keeps_one_to_train_on(prepare):
    rows = tickets(big=100, middle=30, small=10, pair=2, alone=1)
    data = prepare(rows, choices="auto", eval_fraction=0.2)
    assert learned(prepare, data.eval) == {"big": 20, "middle": 6, "small": 2, "pair": 1}
    assert data.summary["labels"]["eval"] == learned(prepare, data.eval)
    assert data.label_counts == learned(prepare, data.train)
    assert (
        learned(prepare, prepare(rows, choices="auto", eval_fraction=0.9).train).keys()
        == data.label_counts.keys()
    )
    listed = prepare(rows, choices=["unseen", *reversed(data.choices.labels)], eval_fraction=0.2)
    assert listed.eval_fingerprint == data.eval_fingerprint and "aren't learned: 'unseen'" in warnings(listed)
    assert "holds out no row" in prepare.refusal(tickets(a=1, b=1), choices="auto", eval_fraction=0.5).cause


def test_rows_with_one_prompt_stay_together_across_sources(prepare):
    paths = [prepare.write("one.jsonl", tickets(a=20, b=20)), prepare.write("two.jsonl", tickets(b=10, a=30))]
    data = prepare(paths, choices="auto", eval_fraction=0.25)
    assert data.summary["eval"]["in_train"] == 0 and 18 <= len(data.eval) <= 22
    assert len(data.train) + len(data.eval) == 80


def test_a_run_without_choices_is_told_of_them_and_keeps_its_tokens_and_its_split(prepare):
    rows = tickets(billing=30, Billing=4, refund=20)
    data = prepare(rows, eval_fraction=0.2)
    assert "The answers are 3 labels" in warnings(data) and "'billing', 'Billing'" in warnings(data)
    assert data.choices is None
    # As the release before --choices held them out.
    assert data.eval.origins["row"].tolist() == [14, 15, 16, 24, 26, 30, 34, 43, 46, 47, 53]
    assert warnings(prepare(rows, eval_fraction=0.2, choices="none")) == ""
    assert "labels" not in prepare([it | {"category": it["text"]} for it in rows]).summary
    for column, are_labels in (("answer", False), ("label", True)):
        numbers = [{"question": f"What is {n} mod 20?", column: n % 20} for n in range(100)]
        assert ("labels" in prepare(numbers).summary) == are_labels


@pytest.mark.parametrize("choices", [None, "auto"])
def test_a_limit_on_a_sorted_file_is_pointed_out(prepare, choices):
    path = prepare.write("sorted.jsonl", tickets(**dict.fromkeys("abcdefg", 10)))
    data = prepare({"path": path, "limit": 25}, choices=choices)
    assert "keeps only 3 of its 7 labels" in warnings(data)
    assert "Labels: 3, from 10 rows of 'a' to 5 of 'c'" in format_data_summary(data.summary)
    assert "shuffle it" in prepare.refusal({"path": path, "limit": 9}, choices="auto").fix


def test_spellings_of_one_label_are_learned_as_the_commonest_or_the_listed_one(prepare):
    spellings = ["Top up", "top up", "top up", " TOP  UP ", "topup", "other"]
    chats = [
        {"conversations": [{"from": "human", "value": it}, {"from": "gpt", "value": it}]} for it in spellings
    ]
    data = prepare(chats, choices="auto")
    assert data.choices.labels == ["other", "top up"] and "'Top up' as 'top up'" in warnings(data)
    assert learned(prepare, data.train) == {"top up": 5, "other": 1}
    assert "user\n TOP  UP <|im_end|>" in prepare.show(data.train)[3]
    questions = read_eval_prompts(data, data.train, prepare.tokenizer)
    assert [it.expected for it in questions] == [*["top up"] * 5, "other"]
    assert learned(prepare, prepare(chats, choices=["TopUp", "other"]).train) == {"TopUp": 5, "other": 1}
    apart = prepare(tickets(mM=2, MM=1), choices=["mM", "MM"])
    assert learned(prepare, apart.train) == {"mM": 2, "MM": 1}


def test_a_label_that_only_held_out_rows_have_is_refused_or_dropped_or_listed(prepare):
    flags = {"eval_dataset": prepare.write("test.jsonl", tickets(A=2, new=1)), "choices": "auto"}
    rows = tickets(a=4, b=4)
    refusal = prepare.refusal(rows, **flags)
    assert "test.jsonl, line 3: The answer 'new' is none of the 2 choices" in refusal.cause
    assert learned(prepare, prepare(rows, **flags, bad_rows="drop").eval) == {"a": 2}
    assert "aren't learned: 'new'" in warnings(prepare(rows, **flags | {"choices": ["a", "b", "new"]}))


@pytest.mark.parametrize(
    ("rows", "choices", "message"),
    [
        ([{"text": "A story."}], "auto", "holds plain text"),
        (tickets(a=2, b=2), "a", "names the column 'a'"),
        (
            [
                {"prompt": "q", "completion": f"A sentence of many more than six words, {it}"}
                for it in range(4)
            ],
            "auto",
            "no set of labels",
        ),
        ([{"messages": [user("q"), assistant("a", reasoning_content="Hm.")]}], ["a", "b"], "has reasoning"),
        ([{"prompt": "q", "completion": "a", "teams": "a or b"}], "teams", "holds no list"),
        ([{"prompt": "q", "completion": "c", "teams": ["a", "b"]}], "teams", "none of the 2 choices"),
    ],
)
def test_data_that_choices_cannot_score_is_refused(prepare, rows, choices, message):
    assert message in prepare.refusal(rows, choices=choices).cause


@pytest.mark.parametrize(
    ("row", "column", "names", "is_shown"),
    [
        ({"options": ["Rome", "Oslo"], "answer": "B"}, "options", ("A", "B"), True),
        ({"options": ["Rome", "Oslo"], "answer": "Oslo"}, "options", ("Rome", "Oslo"), True),
        ({"Cities": '["Rome", "Oslo"]', "answer": "oslo"}, "cities", ("Rome", "Oslo"), False),
    ],
)
def test_a_column_gives_each_row_its_choices(prepare, row, column, names, is_shown):
    data = prepare([{"question": "Where?", **row}], choices=column)
    [question] = read_eval_prompts(data, data.train, prepare.tokenizer)
    assert (question.choices.names, question.expected) == (names, names[1])
    assert ("Rome" in prepare.tokenizer.decode(question.prompt)) == is_shown


@pytest.mark.parametrize(
    ("vocabulary", "flags"),
    [
        ("smol", {}),
        ("smol", {"chat_template": trl_template("qwen3")}),
        ("smol", {"chat_template": trl_template("gptoss")}),
        ("smol", {"prompt_template": "Ticket: {text}\nTeam: {category}\nDone."}),
        ("smol", {"prompt_template": "raw"}),
        ("llama", {"prompt_template": "alpaca"}),
        (
            "llama",
            {
                "chat_template": "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user'"
                " else ' ' + m.content + eos_token }}{% endfor %}"
            },
        ),
    ],
)
def test_a_choice_has_the_tokens_that_training_gives_that_answer(tmp_path, smol_tokenizer, vocabulary, flags):
    prepare = Preparer(tmp_path, smol_tokenizer if vocabulary == "smol" else llama_like_tokenizer())
    labels = [" yes", "no", "card_arrival", "Paris?", "a <|im_start|> b"]
    data = prepare([{"text": "The capital is", "category": it} for it in labels], choices="auto", **flags)
    for example, question in zip(
        data.train, read_eval_prompts(data, data.train, prepare.tokenizer), strict=True
    ):
        prompt = question.choices
        choice = list(prompt.choices[prompt.names.index(question.expected)])
        assert choice == example.labels[example.labels != IGNORE_LABEL].tolist()
        assert prompt.ids + choice == example.input_ids[: len(prompt.ids + choice)].tolist()
