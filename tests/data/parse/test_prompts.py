"""Which columns of a row become the prompt, and which the answer."""

import json

import pytest

from qlora_dist.config.data import DataSettings
from qlora_dist.config.parser import parse_settings
from qlora_dist.data.generated_rows import read_prompts
from qlora_dist.data.render.prompt_format import PromptFormat
from qlora_dist.errors import InputError
from qlora_dist.eval.prompts import read_eval_prompts
from tests.data.runs import advised, assistant, user

PAIR = {"question": "Q", "answer": "R"}
XYZ = ["x", "y", "z"]
ASKED = "Q\n\nA. x\nB. y\nC. z"
LABELLED = [{"label": label, "text": text} for label, text in zip("ABC", XYZ, strict=True)]


def chat(prompt, answer):
    return f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n«{answer}<|im_end|>»\n"


def generated_prompts(prepare, data, rows):
    """What `generate --dataset` gives the model, by the format as a run stores it."""
    stored = PromptFormat.from_json(json.loads(json.dumps(data.prompt_format.to_json())))
    read = read_prompts(DataSettings(dataset=prepare.write("asked.jsonl", rows)), stored.hints)
    return [prepare.tokenizer.decode(stored.encode_prompt(prepare.tokenizer, it.prompt)) for it in read]


@pytest.mark.parametrize(
    ("row", "flags", "prompt", "answer"),
    [
        *(
            ({**PAIR, name: "C"}, {}, "C\n\nQ", "R")
            for name in ("context", "Passage", "document", "schema", "input")
        ),
        (
            {**PAIR, "Documents": ["C", "D"], "db_schema": {"t": ["a"]}},
            {},
            'C\n\nD\n\n{"t": ["a"]}\n\nQ',
            "R",
        ),
        ({**PAIR, "context": None, "passage": ""}, {}, "Q", "R"),
        (
            {"question": "A long passage to read. Q", "context": "A long passage to read.", "answer": "R"},
            {},
            "A long passage to read. Q",
            "R",
        ),
        ({"prompt": [user("Q")], "context": "C", "completion": [assistant("R")]}, {}, "C\n\nQ", "R"),
        ({"instruction": "Q", "context": "C", "response": "R", "category": "qa"}, {}, "Q\n\nC", "R"),
        ({"instruction": "Q", "input": "I", "context": "C", "output": "R"}, {}, "C\n\nQ\n\nI", "R"),
        (
            {"sql_prompt": "Q", "sql_context": "C", "sql": "R"},
            {"prompt_column": "sql_prompt", "completion_column": "sql"},
            "C\n\nQ",
            "R",
        ),
        ({**PAIR, "notes": "N"}, {"prompt_column": ["question", "Notes"]}, "Q\n\nN", "R"),
        ({**PAIR, "age": 7, "context": "C"}, {"prompt_column": "age,question"}, "C\n\n7\n\nQ", "R"),
        ({"a, b": "Q", "answer": "R"}, {"prompt_column": "a, b"}, "Q", "R"),
        (
            {"messages": [user("Q"), assistant("R")], "notes": "N"},
            {"prompt_column": "notes,messages"},
            "N\n\nQ",
            "R",
        ),
        (
            {
                "title": "T",
                "context": "C",
                "question": "Q",
                "answers": {"text": ["R", "S"], "answer_start": [0, 1]},
            },
            {},
            "C\n\nQ",
            "R",
        ),
        ({"context": "C", "question": "Q", "answers": [{"text": "R", "answer_start": 0}]}, {}, "C\n\nQ", "R"),
        ({"passage": "C", "question": "Q", "label": False, "idx": 0}, {}, "C\n\nQ", "false"),
        ({"question": "Q", "choices": XYZ, "answer": "B", "subject": "law"}, {}, ASKED, "B"),
        ({"question": "Q", "choices": XYZ, "answer": "y"}, {}, ASKED, "y"),
        ({"question": "Q", "choices": XYZ, "answer": 0}, {}, ASKED, "A"),
        ({"question": "Q", "choices": XYZ, "answer": 3}, {}, ASKED, "C"),
        ({"question": "Q", "choices": XYZ, "answer": [0, 2]}, {}, ASKED, "A, C"),
        ({"question": "Q", "choices": XYZ, "answer": 1}, {"option_index_base": 0}, ASKED, "B"),
        ({"question": "Q", "choices": ["2", "1", "3"], "answer": "1"}, {}, "Q\n\nA. 2\nB. 1\nC. 3", "1"),
        ({"Question": "Q", "A": "x", "B": "y", "C": "z", "D": "", "Answer": "b"}, {}, ASKED, "B"),
        ({"sentence": "Q", "option1": "x", "option2": "y", "option3": "z", "answer": "2"}, {}, ASKED, "B"),
        ({"ctx": "Q", "ctx_b": "Q", "endings": XYZ, "label": "0", "ind": 4}, {}, ASKED, "A"),
        (
            {"question": "Q", "choices": {"text": XYZ, "label": ["1", "2", "3"]}, "answerKey": "2"},
            {},
            ASKED,
            "B",
        ),
        ({"question": {"stem": "Q", "choices": LABELLED}, "answerKey": "B"}, {}, ASKED, "B"),
        (
            {
                "question": "Q",
                "options": dict(zip("ABC", XYZ, strict=True)),
                "answer": "y",
                "answer_idx": "B",
            },
            {},
            ASKED,
            "y",
        ),
        (
            {"question": "Q", "options": ["(A)x", "(B)y", "(C)z"], "answer": None, "label": "B"},
            {},
            ASKED,
            "B",
        ),
        ({"question": "Q", "options": "['x' 'y'\n 'z']", "correct": "B"}, {}, ASKED, "B"),
        ({"question": "Q", "options": "a) x, b) y", "correct": "b"}, {}, "Q\n\na) x, b) y", "b"),
        (
            {"question": "Q", "ans0": "x", "ans1": "y", "ans2": "z", "answer": "y"},
            {"prompt_column": "question,ans0,ans1,ans2"},
            ASKED,
            "y",
        ),
        ({**PAIR, "paragraph": 3}, {}, "Q", "R"),
        ({"text": "Q", "category": "R"}, {}, "Q", "R"),
        ({"Text": "Q", "Label": 0}, {}, "Q", "0"),
        ({"sentence": "Q", "intent": "R"}, {}, "Q", "R"),
        ({"text": "Q", "intents": ["R"]}, {"completion_column": "intents"}, "Q", '["R"]'),
        ({"id": 1, "ticket": "Q", "category": "R"}, {"completion_column": "category"}, "Q", "R"),
        ({"premise": "C", "hypothesis": "Q", "label": "neutral"}, {}, "C\n\nQ", "neutral"),
    ],
)
def test_training_scoring_and_generation_ask_alike(prepare, row, flags, prompt, answer):
    data = prepare([row], **flags)
    assert prepare.show(data.train) == [chat(prompt, answer)]
    asking = chat(prompt, answer).partition("«")[0]
    [question] = read_eval_prompts(data, data.train, prepare.tokenizer)
    assert (prepare.tokenizer.decode(question.prompt), question.expected) == (asking, answer)
    answer_column = data.prompt_format.trained[0]["answer"]
    unanswered = {name: value for name, value in row.items() if name.lower() != answer_column}
    assert generated_prompts(prepare, data, [row, unanswered]) == [asking] * 2


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("raw", f"C\n\n{ASKED}«A"),
        ("alpaca_no_preamble", f"### Instruction:\nC\n\n{ASKED}\n\n### Response:\n«A"),
        ("{question} ({context})\n{choices}\n={answer}", "Q (C)\nA. x\nB. y\nC. z\n=«A"),
        ("{context}: {prompt}={completion}", f"C: {ASKED}=«A"),
    ],
)
def test_outside_a_chat_template(prepare, template, expected):
    rows = [{"context": "C", "question": "Q", "choices": XYZ, "answer": 0}]
    assert prepare.marked(rows, prompt_template=template) == [f"{expected}<|im_end|>»"]


def test_the_whole_file_tells_how_its_options_are_numbered(prepare):
    def rows(*answers):
        return [{"question": "Q", "choices": XYZ, "answer": it} for it in (*[1] * 40, *answers)]

    assert prepare.marked(rows(0))[0] == chat(ASKED, "B")
    assert prepare.marked(rows(3))[0] == chat(ASKED, "A")
    assert advised(prepare.refusal(rows(2))) == [{"option_index_base": 0}, {"option_index_base": 1}]
    assert "line 42: The answer '3' is none of the row's 3 options" in prepare.refusal(rows(0, 3)).cause


@pytest.mark.parametrize(
    ("row", "flags", "cause"),
    [
        ({"question": "Q", "choices": XYZ, "answer": "E"}, {}, "none of the row's 3 options"),
        ({"question": "Q", "choices": XYZ, "answer": -1}, {"option_index_base": 0}, "none of the row's"),
        ({"question": "Q", "a": "x", "b": "y", "answer": "xy"}, {}, "may be options"),
        (
            {"question": "Q", "options": {"tone": "dry"}, "answer": "R"},
            {},
            "not see the columns ['options']",
        ),
        (
            {"context": "C", "question": "Q", "answers": {"text": [], "answer_start": []}},
            {},
            "holds no answer",
        ),
        ({"question": "Q", "answers": ["R", "S"]}, {}, "not text"),
        (PAIR, {"prompt_column": "notse,question"}, "--prompt_column notse fits no file"),
    ],
)
def test_what_would_teach_a_wrong_answer_is_refused(prepare, row, flags, cause):
    assert cause in prepare.refusal([row], **flags).cause


def test_a_row_to_answer_is_not_asked_without_a_part_of_its_prompt(prepare):
    data = prepare([{**PAIR, "notes": "N"}], prompt_column="notes,question")
    with pytest.raises(InputError, match=r"has no columns \['notes'\]"):
        generated_prompts(prepare, data, [{"question": "Q", "remarks": "N"}])
    data, prose = prepare([PAIR]), "The parcel was lost twice in one week."
    with pytest.raises(InputError, match="would not see the column 'remarks'"):
        generated_prompts(prepare, data, [{"question": "Q", "remarks": prose}])
    assert generated_prompts(prepare, data, [{"question": "Q", "solution": prose, "batch": "first"}])


@pytest.mark.parametrize(
    ("typed", "listed"), [("[b, A]", ("b", "a")), ("b,A", ("b", "a")), ("007", ("007",)), ("# of", ("# of",))]
)
def test_the_command_line_takes_a_list_of_columns(prepare, typed, listed):
    argv = ["--base_model", "-", "--dataset", "-", "--prompt_column", typed]
    given = parse_settings(argv, command="sft", description="").settings.data.prompt_column
    assert PromptFormat(chat_template=None, date="", prompt_column=given).hints.listed_columns() == listed


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({**PAIR, "context": "C", "notes": "N"}, chat("Q", "R")),
        ({"question": "Q", "choices": XYZ, "answer": 1}, chat("Q", "1")),
        ({"text": "Q", "label": "R"}, "«Q<|im_end|>»"),
        ({"text": "T", "instruction": "Q", "response": "R"}, "«T<|im_end|>»"),
        (
            {"question": "Q", "answer": {"text": "R", "answer_start": 0}},
            chat("Q", '{"text": "R", "answer_start": 0}'),
        ),
    ],
)
def test_a_run_that_began_under_earlier_rules_keeps_its_tokens(prepare, row, expected):
    data = prepare([row], rules=2)
    assert prepare.show(data.train) == [expected]
    if "question" in row:
        assert generated_prompts(prepare, data, [row]) == [expected.partition("«")[0]]
