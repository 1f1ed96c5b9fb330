"""Rows in memory give the examples that a file of them gives."""

import copy

import numpy as np
import pytest

from qlora_dist.config.data import DataSettings
from qlora_dist.data.prepare import DataPipeline
from qlora_dist.errors import InputError
from tests.data.runs import DATE, assistant, user

PAIR = {"prompt": "Capital?", "completion": "Paris."}
CHAT = {"messages": [user("Hi"), assistant("Yes"), user("And?"), assistant("No")]}


def pipeline(prepare, **flags):
    settings = DataSettings(dataset="unused", **flags)
    return DataPipeline(settings, prepare.tokenizer, None, len(prepare.tokenizer), DATE)


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        ([PAIR, {"prompt": "Two?", "completion": "2"}], {"system_prompt": "Be brief."}),
        ([PAIR], {"prompt_template": "Q: {prompt} A: {completion}"}),
        ([CHAT, CHAT], {}),
        ([{"instruction": "Add", "input": "1 2", "output": "3"}], {"completion_only": False}),
        ([{"text": "Some plain text."}], {}),
        ([{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}], {}),
    ],
)
def test_rows_give_the_examples_and_the_format_of_a_file(prepare, rows, flags):
    encoder, untouched = pipeline(prepare, **flags), copy.deepcopy(rows)
    examples, from_file = encoder.encode_rows(rows), prepare(rows, **flags)
    for ours, theirs in zip(examples, from_file.train, strict=True):
        assert ours.input_ids.tolist() == theirs.input_ids.tolist()
        assert ours.labels.tolist() == theirs.labels.tolist()
    assert encoder.prompt_format == from_file.prompt_format
    assert rows == untouched


def test_arrays_are_taken_and_no_rows_give_no_examples(prepare):
    encoder = pipeline(prepare)
    assert encoder.prompt_format.stop_token_ids
    assert encoder.encode_rows([]) == []
    assert encoder.encode_rows([{"input_ids": np.arange(3, 6)}])[0].input_ids.tolist() == [3, 4, 5]


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        ([PAIR, {"prompt": "Empty?", "completion": ""}], {}, r"rows\[1\] has no answer"),
        (
            [PAIR, {"prompt": "Long?", "completion": "word " * 300}],
            {"max_length": 200},
            r"rows\[1\] is over the length limit",
        ),
        ([{"text": "a"}, {"text": "word " * 100}], {"max_length": 20}, r"rows\[1\] gives \d+ examples"),
        ([CHAT, {"messages": [assistant("First")]}], {"bad_rows": "drop"}, r"rows\[1\]: "),
        ([PAIR, "text"], {}, r"rows\[1\] is a str"),
        ([PAIR | {"extra": object()}], {}, r"rows\[0\] can't be read"),
        ([PAIR | {"remarks": "The model would need all of these words to answer."}], {}, "would not see"),
    ],
)
def test_a_row_that_is_not_one_example_is_refused(prepare, rows, flags, cause):
    with pytest.raises(InputError, match=cause):
        pipeline(prepare, **flags).encode_rows(rows)
