"""JSON schemas: the masks, and the completions of `generate` and of scoring as jsonschema judges them."""

import json

import jsonschema
import pytest
import torch

import qlora_dist
from qlora_dist.errors import InputError
from qlora_dist.generation.json_schema import JsonSchemaConstraint
from tests import tiny
from tests.generation.schemas import SCHEMAS
from tests.sweeps import sweep

STOPS, PADDED = [0, 2], 272


def accepts(constraint, tokenizer, text, prompt="", stop=2):
    process = constraint.new_logits_processor(tokenizer.encode(prompt))
    ids = [*tokenizer.encode(text), stop]
    for place, token in enumerate(ids):
        logits = process(torch.zeros(PADDED), ids[:place])
        assert logits.equal(process(torch.zeros(PADDED), ids[:place]))  # as after running out of memory
        assert logits[len(tokenizer) :].isinf().all()
        if logits[token].isinf():
            return False
    return True


def test_any_stop_token_ends_whole_json_and_whitespace_has_a_limit():
    tokenizer = tiny.tiny_tokenizer()
    constraint = JsonSchemaConstraint({"type": "object"}, tokenizer, STOPS, PADDED)
    for stop in STOPS:
        for text in (
            '{"a":1}',
            ' {"a": [1, 2]}',
            json.dumps({"a": {"b": ["é"]}}, indent=4, ensure_ascii=False),
        ):
            assert accepts(constraint, tokenizer, text, stop=stop)
        for text in (
            "",
            "{",
            '{"a": "<|im_start|>"}',
            "{" + " " * 50 + "}",
            "{" + "\n" * 50 + "}",
            " " * 50 + "{}",
        ):
            assert not accepts(constraint, tokenizer, text, stop=stop)


@pytest.mark.parametrize("tags", ["spelled", "added", "special"])
def test_the_json_follows_reasoning_that_the_prompt_opened(tags):
    tokenizer = tiny.tiny_tokenizer()
    if tags != "spelled":
        tokenizer.add_tokens(["<think>", "</think>"], special_tokens=tags == "special")
    constraint = JsonSchemaConstraint({"type": "object"}, tokenizer, STOPS, PADDED)
    assert accepts(constraint, tokenizer, "a < b\n</think>\n\n{}", "Hi<think>\n")
    assert not accepts(constraint, tokenizer, "{}", "Hi<think>\n")
    assert not accepts(constraint, tokenizer, "a</think>b</think>{}", "Hi<think>\n")
    assert accepts(constraint, tokenizer, "{}", "Hi<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    ("schema", "fitting", "others"),
    [
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [-5, 2**52], [2**63]),
        (
            {"type": "string", "format": "date"},
            ["2024-02-29", "2000-02-29", "2023-02-28", "2023-12-31"],
            ["2023-02-29", "1900-02-29", "2023-04-31"],
        ),
        ({"type": "string", "format": "date-time"}, ["2023-10-01T12:00:00Z"], ["2023-02-29T12:00:00Z"]),
        (
            {"const": {"format": "date", "default": 1}},
            [{"format": "date", "default": 1}],
            [{"format": "date"}],
        ),
    ],
)
def test_large_bounds_and_leap_days_are_exact(schema, fitting, others):
    tokenizer = tiny.tiny_tokenizer()
    constraint = JsonSchemaConstraint(schema, tokenizer, STOPS, PADDED)
    assert [it for it in fitting + others if accepts(constraint, tokenizer, json.dumps(it))] == fitting


def test_a_special_token_that_the_schema_spells_stays_text():
    tokenizer, ids = tiny.tiny_tokenizer(), []
    process = JsonSchemaConstraint({"const": "<|im_end|>"}, tokenizer, STOPS, PADDED).new_logits_processor()
    while len(ids) < 30 and (token := int(process(torch.zeros(PADDED), ids).argmax())) not in STOPS:
        ids.append(token)
    assert len(ids) < 30 and json.loads(tokenizer.decode(ids, skip_special_tokens=True)) == "<|im_end|>"


def test_a_completion_that_has_left_the_grammar_never_stops(caplog):
    tokenizer = tiny.tiny_tokenizer()
    process = JsonSchemaConstraint({"type": "object"}, tokenizer, STOPS, PADDED).new_logits_processor()
    logits = process(torch.zeros(PADDED), tokenizer.encode("x"))
    assert logits[STOPS].isinf().all() and logits.isfinite().any() and "count as cut" in caplog.text


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "text"}, "Invalid type: text$"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "format": "isbn"}, "isbn"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        ({"$ref": "#/$defs/gone"}, "gone"),
        ({"$ref": "#"}, "no JSON fits"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"const": float("nan")}, "not JSON"),
        ({"properties": {"default": {"enum": [[2**53 + 1]]}}}, "would be rounded"),
        ({"type": "integer", "minimum": 2**60 + 1}, "would be rounded"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, words):
    with pytest.raises(InputError, match=f"(?m){words}"):
        JsonSchemaConstraint(schema, tiny.tiny_tokenizer(), STOPS, PADDED)


@pytest.mark.parametrize("name", sweep(SCHEMAS, usual=["ticket"]))
@pytest.mark.parametrize("count", [8, pytest.param(100, marks=pytest.mark.exhaustive)])
def test_samples_validate_or_are_marked_as_cut(llama, name, count):
    asked = {"num_samples": count, "temperature": 1.0, "max_new_tokens": 250, "dtype": "float32"}
    samples = qlora_dist.generate(
        base_model=llama, prompt="JSON, please.", json_schema=SCHEMAS[name], **asked
    )
    whole = [it.answer for it in samples if it.stopped]
    assert len(samples) == count and len(set(whole)) >= count / 4
    for answer in whole:
        jsonschema.validate(json.loads(answer), SCHEMAS[name], format_checker=jsonschema.FormatChecker())


def is_yes(answer, row):
    return answer.strip() == '"yes"'


def test_evaluate_scores_under_the_schema_and_refuses_a_bad_one_before_loading(base, tmp_path, monkeypatch):
    flags = {name: base[name] for name in ("base_model", "cache_dir", "dtype")}
    flags |= {"dataset": base["eval_dataset"], "eval_metric": is_yes, "json_schema": tmp_path / "schema.json"}
    flags["json_schema"].write_text('{"const": "yes"}')
    assert qlora_dist.evaluate(**flags).eval_metrics == {"is_yes": 1}
    monkeypatch.setattr("qlora_dist.tools.evaluate.load_engine", None)
    for text, words in (
        ('{"type": "text"}', "Invalid type"),
        ("{", "can't be read as JSON"),
        ("[]", "no JSON object"),
    ):
        flags["json_schema"].write_text(text)
        with pytest.raises(InputError, match=words):
            qlora_dist.evaluate(**flags)


@pytest.mark.exhaustive
@pytest.mark.parametrize("chosen_by", ["eval_loss", "is_yes"])
def test_a_run_goes_on_under_another_schema_unless_a_score_chooses_its_best(base, tmp_path, chosen_by):
    flags = base | {"output_dir": tmp_path, "eval_metric": is_yes, "metric_for_best_model": chosen_by}
    flags |= {"lr_scheduler_type": "constant_with_warmup", "max_steps": 1, "save_steps": 1, "eval_steps": 1}
    run = qlora_dist.finetune(**flags, json_schema={"const": "yes"})
    assert run.base_metrics == run.eval_metrics == {"is_yes": 1}
    flags |= {"max_steps": 2, "extend": True, "json_schema": {"const": "no"}}
    if chosen_by == "is_yes":
        with pytest.raises(InputError, match="--json_schema has changed"):
            qlora_dist.finetune(**flags)
    else:
        run = qlora_dist.finetune(**flags)
        assert run.eval_metrics == {"is_yes": 0} and "is_yes" not in run.base_metrics
