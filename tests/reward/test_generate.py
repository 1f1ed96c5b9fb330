"""`generate` with a reward model, on the rows that users have."""

import csv
import json

import pytest

import qlora_dist
from qlora_dist import InputError
from tests import tiny
from tests.ranks import command
from tests.reward import plain
from tests.reward.test_in_grpo import save_encoder

pytestmark = pytest.mark.slow

LONGER = [*plain.chat("Add 1, 2.", "3"), *plain.chat("And 4?", "7")]
ROWS = [
    {"question": "Add 1, 2.", "answer": "=3", "id": 7, "reward": "mine"},
    {"messages": LONGER},
    {"prompt": "Add 5, 5.", "sample": 0, "answer": "5+5", "stopped": False},
    {"prompt": "Add 5, 5.", "completion": ""},
    {"chosen": plain.chat("Add 2, 2.", "4"), "rejected": plain.chat("Add 2, 2.", "5")},
]
CHATS = [
    plain.chat("Add 1, 2.", "=3"),
    LONGER,
    *(plain.chat("Add 5, 5.", it) for it in ("5+5", "")),
    ROWS[4]["chosen"],
]


@pytest.fixture(scope="module")
def expected(trained):
    return plain.score_alone(*plain.load(trained.folder, "nf4"), CHATS)


@pytest.mark.exhaustive
def test_each_row_gets_its_own_answers_reward_in_a_file_that_goes_on(trained, expected, tmp_path):
    job = {"adapter": trained.folder, "dataset": tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)}
    output = tmp_path / "rewards.csv"
    assert [it.reward for it in qlora_dist.generate(**job, output=output)] == pytest.approx(
        expected, abs=1e-4
    )
    whole = output.read_bytes()
    lines = list(csv.DictReader(whole.decode("utf-8-sig").splitlines()))
    assert [float(it["reward"]) for it in lines] == pytest.approx(expected, abs=1e-4)
    assert (lines[0]["answer"], lines[0]["row_reward"], lines[0]["rejected_reward"]) == ("'=3", "mine", "")
    assert float(lines[4]["rejected_reward"]) != float(lines[4]["reward"])

    output.write_bytes(whole[:-9])
    assert len(qlora_dist.generate(**job, output=output)) == 5 and output.read_bytes() == whole
    with pytest.raises(InputError, match="the data has changed"):
        qlora_dist.generate(**job, output=output, system_prompt="Judge.")


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_two_ranks_print_the_same_rewards(trained, expected, tmp_path, strategy):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    for model in ({"adapter": trained.folder}, {"base_model": trained.folder / "merged"}):
        printed = command("generate", 2, **model, dataset=dataset, strategy=strategy).succeeded().stdout
        rewards = [json.loads(line)["reward"] for line in printed.splitlines()]
        assert rewards == pytest.approx(expected, abs=1e-4 if "adapter" in model else 0.02)


def test_an_encoder_reads_a_prompt_and_its_answer_as_a_pair(tmp_path):
    model, tokenizer = plain.load(save_encoder(tmp_path / "encoder"))
    rows = tiny.sums(3)
    found = qlora_dist.generate(base_model=tmp_path / "encoder", dataset=rows, dtype="float32")
    expected = [model(**tokenizer(*row.values(), return_tensors="pt")).logits.item() for row in rows]
    assert [it.reward for it in found] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("rows", "own", "message"),
    [
        ([{"prompt": "Add 1, 2."}], {}, "Row 1: It has no answer"),
        ([ROWS[0], {"messages": LONGER[:3]}], {}, "Row 2: It has no answer"),
        ([{"prompt": "1" * 600, "completion": "2"}], {}, "the model's context is 512"),
        (ROWS, {"temperature": 0.5}, "--temperature has no meaning"),
        (ROWS, {"eval_metric": "chrf"}, "--eval_metric has no meaning"),
    ],
)
def test_rows_and_flags_that_cannot_be_obeyed_are_refused(trained, rows, own, message):
    with pytest.raises(InputError, match=message):
        qlora_dist.generate(trained.folder, dataset=rows, **own)
