"""A refusal of columns gives the flags for each likely reading, and each of them reads the file."""

import re

import pytest
from openpyxl import Workbook

from qlora_dist.config.parser import settings_from_keywords
from qlora_dist.errors import InputError
from tests.data.runs import advised, assistant, user

PAIR = {"question": "Q", "answer": "A"}
LONG = "T" + " and so on" * 40


@pytest.mark.parametrize(
    ("row", "flags", "readings"),
    [
        ({**PAIR, "customer_notes": "N"}, {}, ["NQ«A", "Q«A"]),
        ({**PAIR, "evidence": "E", "justification": "J"}, {}, ["EQ«A", "Q«A"]),
        ({**PAIR, "Dossier": "D", "Rationale": "R", "context": "C"}, {}, ["DCQ«A", "CQ«A"]),
        ({**PAIR, "solution": "S"}, {}, ["Q«S", "Q«A"]),
        ({"instruction": "I", "context": "C", "response": "R", "the, hint": "H"}, {}, ["HIC«R", "IC«R"]),
        ({"messages": [user("P"), assistant("B"), user("Q")], "reply": "R"}, {}, ["PBQ«R", "P«BQ"]),
        ({"text": LONG, "category": "C"}, {}, ["T«C", "«T"]),
        ({"text": "T", "category": "C", "title": "H"}, {}, ["HT«C", "«T", "T«C"]),
        ({**PAIR, "context": "C"}, {"prompt_template": r"{question}\n{answer}"}, ["CQ«A", "Q«A"]),
        ({"instruction": "I", "context": ["C", "D"], "response": "R"}, {}, ["CDI«R", "I«R"]),
        ({"text": "T", "topic": "C"}, {}, ["T«C", "«T"]),
        ({"text": "T", "title": "H"}, {}, ["T«H", "H«T", "«T"]),
        ({"en": "E", "fr": "F"}, {}, ["E«F", "F«E"]),
        ({"en": "E", "de": "D", "fr": "F"}, {}, ["E«F", "ED«F", "E«D", "EF«D"]),
        ({"code": "C", "input": "I", "output": "O"}, {}, ["I«C", "CI«O", "I«O"]),
        ({"code": "C", **PAIR}, {}, ["CQ«A", "Q«C", "Q«A"]),
        ({"conclusion": "C", "premises": ["P", "R"], "premises-fol": ["F"], "label": "L"}, {}, ["PRC«L"]),
        ({"rude": "R", "polite1": "P", "polite2": "Q"}, {}, ["R«P", "PQ«R"]),
        ({"user_query": "Q", "bot_response": "R", "hallucination": "No"}, {}, ["Q«R", "QR«N"]),
        ({"id": 1, "body": "B"}, {}, ["«B"]),
        ({"sent1": "S", "sent2": "T", "ending0": "x", "ending1": "y", "label": 0}, {}, ["STAB«A"]),
        (
            {
                "sql_complexity": "X",
                "sql_prompt": "Q",
                "sql_context": "C",
                "sql": "S",
                "sql_explanation": "E",
            },
            {},
            ["CQ«S"],
        ),
        ({"id": 1, "items": [{**PAIR, "notes": "N"}]}, {}, ["NQ«A", "Q«A"]),
        ({"dialogue": "D", "summary": "S", "topic": "T"}, {}, ["D«S"]),
        ({"db_id": "x", "query": "S", "query_toks": ["S"], "question": "Q"}, {}, ["Q«S"]),
        ({"prompt": "P", "canonical_solution": "S", "test": "T"}, {}, ["P«S"]),
        ({"heading": "H", "body": "B", "team": "T"}, {"completion_column": "team"}, ["HB«T"]),
        ({"ticket": "Q", "team": "T"}, {"prompt_column": "ticket"}, ["Q«T"]),
        (PAIR, {"completion_column": "anwser"}, ["Q«A"]),
        ({"prompt": "Q", "chosen": "C", "rejected": "R", "critique": "X"}, {}, ["Q«C"]),
    ],
)
def test_each_suggestion_gives_its_reading(prepare, row, flags, readings):
    suggested = advised(prepare.refusal([row], **flags))
    texts = [prepare.marked([row], **flags | it)[0] for it in suggested]
    assert [re.sub("[^A-Z«]", "", text) for text in texts] == readings


def test_a_suggestion_also_covers_the_rows_far_down_the_file(prepare):
    rows = [{"ask": "Q", "reply": "R"}] * 50 + [
        {"ask": "Q", "reply": "R", "why": "W"},
        {"ask": "Q", "reply": None},
    ]
    [flags] = advised(prepare.refusal(rows))
    assert flags == {
        "prompt_column": "ask",
        "completion_column": "reply",
        "ignore_columns": "why",
        "bad_rows": "drop",
    }
    assert len(prepare(rows, **flags).train) == 51


def test_a_suggestion_covers_a_column_that_is_a_copy_in_the_rows_that_are_tried(prepare):
    rows = [{**PAIR, "second_opinion": "A"}] * 20 + [{**PAIR, "second_opinion": "B"}]
    assert len(prepare(rows, **advised(prepare.refusal(rows))[-1]).train) == 21


def test_a_suggestion_says_so_if_most_rows_have_no_answer(prepare):
    rows = [{"ask": "Q", "reply": it} for it in ("R", "", "")]
    assert len(prepare(rows, **advised(prepare.refusal(rows))[0]).train) == 1


def test_a_table_with_no_header_is_told_so_and_a_constant_is_not_its_answer(prepare):
    path = prepare.write("rows.tsv", "".join(f"ask{n}x\treply{n}x\tseen\n" for n in range(5)))
    refusal = prepare.refusal(path)
    assert refusal.fix.startswith("Its first line looks like a row")
    flags = advised(refusal)[0]
    assert flags == {
        "column_names": "column 1,column 2,column 3",
        "prompt_column": "column 1",
        "completion_column": "column 2",
        "ignore_columns": "column 3",
    }
    texts = prepare.marked(path, prompt_template="raw", **flags)
    assert texts == [f"ask{n}x«reply{n}x<|im_end|>»" for n in range(5)]


@pytest.mark.parametrize("name", ["rows.csv", "rows.tsv", "rows.xlsx"])
def test_column_names_make_line_1_an_example(prepare, name):
    rows = [['Say "A"', "A"], ["Q, then", "007"]]
    path = prepare.write(name, "\n".join(map((";" if name == "rows.csv" else "\t").join, rows)))
    if name == "rows.xlsx":
        book = Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    source = {"path": str(path), "column_names": ["prompt", "completion"]}
    texts = prepare.marked(source, prompt_template="raw")
    assert texts == [f"{prompt}«{answer}<|im_end|>»" for prompt, answer in rows]
    assert "names 3" in prepare.refusal(path, column_names="prompt,completion,id").cause


def test_column_names_do_not_make_a_header_an_example(prepare):
    path = prepare.write("rows.csv", "answer,question\nA,Q\n")
    assert "has the header" in prepare.refusal(path, column_names="prompt,completion").cause


def test_a_large_source_is_refused_before_it_is_tokenised(prepare, monkeypatch):
    monkeypatch.setattr("qlora_dist.data.source_plan._LARGE_SOURCE", 1000)
    refusal = prepare.refusal([PAIR] * 100 + [{**PAIR, "notes": "N"}])
    assert "['notes'], filled in 1 of 17 sampled rows" in refusal.cause
    assert len(advised(refusal)) == 2


def test_an_unfit_flag_is_still_known_by_its_name(prepare):
    assert prepare.refusal([PAIR], prompt_column="ask").flag == "prompt_column"


def test_a_column_that_only_a_late_row_has_can_be_put_in_the_prompt(prepare):
    rows = [PAIR] * 40 + [{**PAIR, "notes": "N"}]
    assert "\nN\n\nQ<" in prepare.marked(rows, **advised(prepare.refusal(rows))[0])[-1]


def test_a_nested_file_is_told_the_path_to_its_rows_and_their_columns(prepare):
    rows = [{"version": "one", "rounds": [{"items": [{"ask": "Q", "reply": "A"}]}]}] * 2
    assert advised(prepare.refusal(rows)) == [
        {"record_path": "rounds.items", "prompt_column": "ask", "completion_column": "reply"}
    ]


def test_a_labels_prompt_is_offered_whole_without_the_votes_that_made_the_label(prepare):
    rows = [
        {
            "claim": f"C{n}",
            "claim_label": label,
            "findings": [
                {
                    "evidence_id": f"the page with the long name, line {n}",
                    "evidence_label": label,
                    "evidence": f"E{n}",
                    "spread": n / 7,
                    "votes": [label, label, None],
                }
            ],
        }
        for n, label in enumerate(["holds", "fails"] * 2)
    ]
    suggested = advised(prepare.refusal(rows))
    assert [(it["prompt_column"], it["completion_column"]) for it in suggested[:2]] == [
        ("claim,evidence,spread", "evidence_label"),
        ("claim,evidence", "evidence_label"),
    ]
    assert not any("votes" in it["prompt_column"] for it in suggested)
    assert prepare.marked(rows, **suggested[1])[1].count("fails") == 1


def test_flags_that_are_not_sfts_get_advice_that_fits_the_command():
    def fix(**flags):
        with pytest.raises(InputError) as refusal:
            settings_from_keywords({"base_model": "-", "dataset": "-", **flags})
        return refusal.value.fix

    assert fix(label_column="category").startswith(
        "If it names the label to learn, give it as --completion_column"
    )
    assert "config" not in fix(frobnicate=1)


@pytest.mark.parametrize(
    ("column", "who", "what"),
    [("dialog", "speaker", "content"), ("messages", "role", "content"), ("turns", "party", "text")],
)
def test_speakers_with_other_names_are_offered_each_role(prepare, column, who, what):
    turns = zip(["Seeker", "helper", "Seeker"], "QAB", strict=True)
    rows = [{column: [{who: name, what: text} for name, text in turns]}]
    refusal = prepare.refusal(rows)
    assert "['seeker', 'helper']" in refusal.fix
    first, second = advised(refusal)[:2]
    assert first == {"roles": "seeker:user,helper:assistant"}
    assert second == {"roles": "seeker:assistant,helper:user", "system_prompt": "You are the seeker."}
    assert re.findall("«(.)", prepare.marked(rows, **second)[0]) == ["Q", "B"]
    source = {"path": prepare.write("own.jsonl", rows), **first}
    assert prepare.marked(source) == prepare.marked([{"messages": [user("Q"), assistant("A"), user("B")]}])


def test_roles_must_name_every_speaker_and_only_known_roles(prepare):
    rows = [{"dialog": [{"speaker": "a", "content": "Q"}, {"speaker": "b", "content": "A"}]}]
    assert "unknown role 'b'" in prepare.refusal(rows, roles="a:user").cause
    assert "'b:helper'" in prepare.refusal(rows, roles="a:user,b:helper").cause
