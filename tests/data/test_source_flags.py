"""Columns and templates that are set for one source of a mix."""

import json

import pytest

from qlora_dist.config.commands import PromptSettings
from qlora_dist.config.data import DataSettings, parse_dataset_specs
from qlora_dist.config.flags import ErrorCollector, FlagParser
from qlora_dist.data.framing import select_prompt_format, source_formats, without_source_flags
from qlora_dist.data.generated_rows import read_formatted_prompts
from qlora_dist.data.prepare import prepare_data
from qlora_dist.data.render.prompt_format import PromptFormat
from qlora_dist.errors import InputError
from tests.data.runs import DATE, assistant, user

END = "<|im_end|>»"


@pytest.fixture
def mix(prepare):
    return [
        {
            "path": prepare.write("words.csv", "en,fr\ncat,chat\n"),
            "prompt_column": "en",
            "completion_column": "fr",
            "prompt_template": "French for {en}: {fr}",
        },
        {
            "path": prepare.write("chats.jsonl", [{"messages": [user("a"), assistant("b")]}]),
            "system_prompt": "Be brief.",
        },
        {
            "path": prepare.write("docs.csv", "body\nÉté\n".encode("cp1252")),
            "dataset_text_field": "body",
            "encoding": "cp1252",
        },
        {"path": prepare.write("faq.csv", "question,answer\nc,d\n")},
    ]


def test_each_source_gives_what_it_gives_alone_under_those_flags(prepare, mix):
    alone = [prepare.marked(it["path"], **{key: it[key] for key in it.keys() - {"path"}}) for it in mix]
    assert prepare.marked(mix) == [text for texts in alone for text in texts]
    assert alone[0] == [f"French for cat: «chat{END}"]


def test_a_source_ignores_only_its_own_columns(prepare):
    row = {"question": "a", "answer": "b", "hint": "Look twice."}
    refusal = prepare.refusal(
        [
            {"path": prepare.write("quiet.jsonl", [row]), "ignore_columns": ["hint"]},
            {"path": prepare.write("loud.jsonl", [row])},
        ]
    )
    assert "loud.jsonl: The model would not see the columns ['hint']" in refusal.cause


def test_one_file_can_be_listed_twice_and_each_reading_has_its_own_cache_entry(prepare, mix):
    forward = {"path": mix[0]["path"], "prompt_column": "en", "completion_column": "fr"}
    backward = {**forward, "prompt_column": "fr", "completion_column": "en"}
    assert prepare.marked([forward, backward], prompt_template="raw") == [f"cat«chat{END}", f"chat«cat{END}"]
    fingerprints = {prepare([forward, {**backward, "system_prompt": it}]).fingerprint for it in "ab"}
    assert len(fingerprints) == 2


def test_the_runs_flag_is_the_default_and_null_sets_it_aside(prepare, mix):
    texts = prepare.marked(
        [mix[1], mix[3], {**mix[3], "system_prompt": None}, mix[2]], system_prompt="Be kind."
    )
    assert [("Be brief." in it, "Be kind." in it) for it in texts] == [(1, 0), (0, 1), (0, 0), (0, 0)]


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"prompt_column": "typo"}, "In the source .*faq.csv: --prompt_column typo fits no file"),
        ({"response_template": "A:"}, "In the source .*faq.csv: --response_template applies only"),
        ({"prompt_template": "alpacca"}, "In the source .*faq.csv: .*no known name"),
        ({"prompt_template": {"question": None}}, "(?s)`prompt_template` is .*in quotes"),
        ({"overlong": "cut"}, "(?s)`overlong` is 'cut'.*'truncate'"),
        ({"chat_template": "x"}, "(?s)unknown keys.*hold for the whole run"),
    ],
)
def test_a_flag_that_its_source_would_not_obey_is_refused(prepare, mix, own, message):
    with pytest.raises(InputError, match=message):
        prepare([mix[0], {**mix[3], **own}])


def test_held_out_and_evaluated_rows_are_read_like_the_source_that_has_their_columns(prepare, mix):
    held = [prepare.write("held.csv", "en,fr\ndog,chien\n"), prepare.write("held2.csv", "body\nHiver é\n")]
    data = prepare(mix, eval_dataset=held)
    assert prepare.show(data.eval) == [f"French for dog: «chien{END}", f"«Hiver é{END}"]

    def evaluated(path, **flags):
        settings = DataSettings(dataset=path, cache_dir=str(prepare.folder / "cache"), **flags)
        sizes = {"context_length": None, "vocab_size": len(prepare.tokenizer)}
        trained = without_source_flags(data.prompt_format.trained, flags)
        found = prepare_data(
            settings, prepare.tokenizer, **sizes, start_date=DATE, show_progress=False, trained=trained
        )
        return prepare.show(found.train)[0]

    assert evaluated(held[0]) == f"French for dog: «chien{END}"
    assert evaluated(held[0], prompt_template="raw") == f"dog«chien{END}"
    assert [evaluated(mix[n]["path"]) for n in (1, 3)] == prepare.show(data.train)[1::2]


def test_generation_gives_each_prompt_the_format_of_the_source_that_it_resembles(prepare, mix):
    data = prepare(mix)
    trained = [text.partition("«")[0] for text in prepare.show(data.train)]
    formats = source_formats(PromptFormat.from_json(json.loads(json.dumps(data.prompt_format.to_json()))))

    def text(prompt_format, prompt):
        return prepare.tokenizer.decode(prompt_format.encode_prompt(prepare.tokenizer, prompt))

    def texts(dataset):
        prompts = read_formatted_prompts(DataSettings(dataset=dataset), formats)
        return [text(prompt_format, read.prompt) for prompt_format, read in prompts]

    assert text(data.prompt_format, "cat") == trained[0]
    assert [text(select_prompt_format(formats, it), it) for it in ("cat", [user("a")])] == trained[:2]
    new = [prepare.write("new.csv", "en\ncat\n"), prepare.write("new2.csv", "question\nc\n")]
    assert texts(new) == [trained[0], trained[3]]
    assert texts([mix[0], mix[1], mix[3]]) == [trained[0], trained[1], trained[3]]
    assert texts({"path": new[1], "prompt_template": "Q: {question} A:"}) == ["Q: c A:"]


@pytest.mark.parametrize("text", ["# Rules", "Role: {x}", "007", "null", "[a]"])
def test_text_within_a_flag_stays_text(text):
    source = {"path": "a.csv", "system_prompt": text, "weight": "5e-1"}
    flags = FlagParser("sft", "", [DataSettings])
    typed = flags.from_argv(["--dataset", json.dumps([source]), "--eval_dataset", json.dumps(source)])
    assert (typed["dataset"], typed["eval_dataset"]) == ([source], source)
    assert flags.read_mapping({"dataset": [dict(source)]}, "", ErrorCollector()) == {"dataset": [source]}
    [spec] = parse_dataset_specs(typed["dataset"], "dataset")
    assert (spec.flags["system_prompt"], spec.weight) == (text, 0.5)
    messages = [user(text)]
    assert FlagParser("generate", "", [PromptSettings]).from_argv(["--messages", json.dumps(messages)]) == {
        "messages": messages
    }


def test_a_templates_variable_is_text_unless_it_spells_a_value():
    given = {"a": "False", "b": "3", "c": "Role: x", "d": "007", "e": True}
    typed = FlagParser("sft", "", [DataSettings]).from_argv(["--chat_template_kwargs", json.dumps(given)])
    assert typed["chat_template_kwargs"] == given | {"a": False, "b": 3}


def test_a_row_with_no_input_takes_the_other_format_also_when_it_is_asked(prepare):
    rows = [{"q": "a", "hint": hint, "a": "b"} for hint in ("h", "", None, 0)]
    formats = {"prompt_template": "{q} ({hint}): {a}", "no_input_template": "{q}: {a}"}
    path = prepare.write("rows.jsonl", rows)
    assert prepare.marked(path, **formats) == [f"a{it}: «b{END}" for it in (" (h)", "", "", " (0)")]
    ids = prepare(path, **formats).prompt_format.encode_prompt(prepare.tokenizer, "c")
    assert prepare.tokenizer.decode(ids) == "c: "
    with pytest.raises(InputError, match="lacks a column"):
        prepare(path, no_input_template="{q}: {a}")


@pytest.mark.parametrize("style", ["chat", "alpaca"])
def test_the_rows_system_prompts_can_be_left_out(prepare, caplog, style):
    def rows(**system):
        opening = [{"role": "system", "content": it} for it in system.values()]
        chats = prepare.write("chats.jsonl", [{"messages": [*opening, user("a"), assistant("b")]}])
        return [chats, prepare.write("pairs.jsonl", [{"instruction": "c", "output": "d", **system}])]

    without = prepare.marked(rows(), prompt_template=style)
    assert prepare.marked(rows(system="Obey."), prompt_template=style, drop_system_message=True) == without
    assert "system" not in caplog.text.replace(str(prepare.folder), "")
    assert all("Obey." in it for it in prepare.marked(rows(system="Obey."), prompt_template=style))


def test_duplicates_go_across_sources_before_rows_are_held_out_and_weighted(prepare):
    def source(name, letters, **keys):
        return {"path": prepare.write(name, [{"text": it} for it in letters]), **keys}

    mix = [source("1.jsonl", "abab"), source("2.jsonl", "bcc", weight=2), source("3.jsonl", "a", weight=1.5)]
    assert prepare.marked(mix, deduplicate=True) == prepare.marked([source("4.jsonl", "abcc")])
    assert prepare(mix, deduplicate=True).summary["dropped_duplicates"] == 5
    many = source("5.jsonl", "abcd" * 9)
    for deduplicate, examples in ((False, 9), (True, 1)):
        held = prepare(many, eval_fraction=0.25, deduplicate=deduplicate).summary["eval"]
        assert (held["examples"], held["in_train"]) == (examples, 0)
