"""One tokenizer a run: in training, in its checkpoints, in a run that starts from it, and in each command."""

import json
import re
import shutil

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from qlora_dist.checkpoint.adapter import open_adapter
from qlora_dist.config.model import AdapterSettings, ModelSettings
from qlora_dist.config.settings import Settings
from qlora_dist.data.render.tokens import RenderedText, SpanTokenizer
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.errors import InputError
from qlora_dist.export.merge import merge_adapter
from qlora_dist.models.source import add_named_tokens, allow_special_tokens_in_text, find_token_id, open_model
from qlora_dist.tools.inspect import tokenize_without_weights
from tests import tiny
from tests.checkpoint.test_folder import FORMAT_1, edit
from tests.export.test_option_pairs import with_tags
from tests.ranks import command, train
from tests.runtime import faults
from tests.runtime.outcomes import assert_fails_with, assert_same_run, assert_stopped

TURNS = tiny.CHAT_TEMPLATE.replace("<|im_start|>", "{{ '<' + 'turn>' }}")


def word_tokenizer():
    """In SentencePiece's manner, with a piece that no text becomes and a spare special token."""
    pieces = ["<unk>", "▁", "▁ok", "ok", "▁bo", "▁is", "tion", "▁t", "ion", "1", "\n", "▁1", "<spare>"]
    scores = [(piece, -1.5 if piece == "tion" else -1.0) for piece in pieces]
    core = Tokenizer(models.Unigram(scores, unk_id=0))
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()])
    core.decoder = decoders.Metaspace()
    core.add_special_tokens(["<|im_end|>", "<|im_start|>", "<reserved>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>")


def test_known_tokens_stay_as_they_are():
    tokenizer, names = word_tokenizer(), ["ok", "is", "tion", "▁bo", "<reserved>"]
    before = tokenizer.backend_tokenizer.to_str()
    add_named_tokens(tokenizer, names, None)
    assert tokenizer.backend_tokenizer.to_str() == before
    found = tokenizer.convert_ids_to_tokens([find_token_id(tokenizer, name) for name in names])
    assert found == ["ok", "▁is", "tion", "▁bo", "<reserved>"]


def test_of_new_tokens_only_those_that_mark_turns_are_special():
    tokenizer, names = word_tokenizer(), ["<calc>", "<spare>", "<turn>"]
    listed = tokenizer.convert_tokens_to_ids("<spare>")
    add_named_tokens(tokenizer, names, TURNS)
    ids = tokenizer.encode("".join(names))
    assert tokenizer.convert_ids_to_tokens(ids) == names and ids[1] == listed
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<calc><spare>"


def test_a_row_may_spell_a_named_special_token_but_never_one_that_marks_turns(tmp_path):
    tokenizer, names = word_tokenizer(), ["<reserved>", "<|im_start|>", "<|im_end|>"]
    allow_special_tokens_in_text(tokenizer, names, tiny.CHAT_TEMPLATE)
    tokenizer.save_pretrained(tmp_path)
    vocabulary = SpanTokenizer(AutoTokenizer.from_pretrained(tmp_path))
    ids = vocabulary.encode(
        [RenderedText(vocabulary.escape_special_tokens("".join(names)), [], [])]
    ).ids.tolist()
    assert [token in ids for token in tokenizer.convert_tokens_to_ids(names)] == [True, False, False]


def test_a_checkpoint_without_a_tokenizer_gets_its_runs_tokens(tmp_path, caplog):
    checkpoint = shutil.copytree(FORMAT_1 / "checkpoint-2", tmp_path / "checkpoint")
    edit(checkpoint / "qlora_dist.json", '"train_tokens": "auto"', '"train_tokens": "<calc>,k"')
    tokenizer = open_adapter(checkpoint).tokenizer(
        open_model(ModelSettings(base_model=str(FORMAT_1 / "model")))
    )
    assert tokenizer.encode("<calc>") == [259]
    assert tokenizer.decode(tokenizer.encode("book"), skip_special_tokens=True) == "book"
    assert "cut <calc> into pieces" in caplog.text


@pytest.fixture(scope="module")
def tagged(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagged")
    return {
        **base,
        "base_model": tiny.save_tiny_model(folder / "base", vocab_size=259),
        "dataset": with_tags(folder / "train.jsonl", 14, seed=0),
        "eval_dataset": with_tags(folder / "eval.jsonl", 3, seed=1),
        "max_steps": 3,
    }


@pytest.fixture(scope="module")
def first(tagged, tmp_path_factory):
    own = {"train_tokens": "<calc>,<turn>,<never>", "chat_template": TURNS}
    return train(tmp_path_factory.mktemp("first"), **tagged, **own).succeeded()


@pytest.mark.slow
def test_a_checkpoint_tokenises_as_its_run_in_every_command(tagged, first, tmp_path):
    assert "'<calc>' is token 259 (new)" in first.console
    assert "names '<never>', which never occurs" in first.console
    checkpoint = first.folder / "checkpoint-3"
    data = {"dataset": tagged["eval_dataset"], "cache_dir": tagged["cache_dir"]}
    evaluated = command("evaluate", adapter=checkpoint, json=True, **data).succeeded()
    assert json.loads(evaluated.stdout)["eval_loss"] == pytest.approx(first.result["eval_loss"], abs=1e-5)

    merge_adapter(checkpoint, tmp_path / "merged")
    shown = command("inspect", base_model=tagged["base_model"], init_adapter=checkpoint, json=True, **data)
    ids = json.loads(shown.succeeded().stdout)["examples"][0]["input_ids"]
    assert ids.count(259) == 1 and ids.count(260) == 2
    row = tiny.sums(1, seed=1)[0]
    contents = {"user": row["prompt"], "assistant": f"<calc>{row['completion']}</calc>"}
    messages = [{"role": role, "content": content} for role, content in contents.items()]
    for folder in (first.folder, checkpoint, tmp_path / "merged"):
        assert AutoTokenizer.from_pretrained(folder).apply_chat_template(messages)["input_ids"] == ids


@pytest.mark.slow
@pytest.mark.parametrize("is_swapped", [False, True], ids=["deleted", "the base's"])
def test_an_adapter_that_has_lost_its_tokens_is_refused(tagged, first, tmp_path, is_swapped):
    copy = shutil.copytree(first.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("tokenizer*"))
    if is_swapped:
        tiny.tiny_tokenizer().save_pretrained(copy)
    with pytest.raises(InputError, match="was trained with '<calc>'"):
        merge_adapter(copy, tmp_path / "merged")


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_run_keeps_its_first_adapters_rows_trains_new_ones_and_outlives_that_folder(
    tagged, first, tmp_path
):
    start = shutil.copytree(first.folder, tmp_path / "start")
    flags = {**tagged, "train_tokens": "</calc>", "weight_decay": 0.0, "init_adapter": start}
    unbroken = train(tmp_path / "unbroken", **flags).succeeded()
    name = next(name for name in first.weights if "embed_tokens" in name)
    old, new = first.weights[name], unbroken.weights[name]
    assert new[2].equal(old[2]), "<never> has no gradient, so it is still the first adapter's"
    assert len(new) == 4 and not new[3].equal(old[2]), "</calc> began as the same mean, and was trained"

    assert_stopped(train(tmp_path / "run", **flags, before=faults.stop_in_update(3)), "SIGTERM", 2)
    moved = start.rename(tmp_path / "moved")
    assert_same_run(train(tmp_path / "run", **flags), unbroken)
    assert (
        "nothing is trained"
        in train(tmp_path / "run", **{**flags, "init_adapter": moved}).succeeded().console
    )
    other = train(tmp_path / "run", **{**flags, "init_adapter": unbroken.folder})
    assert_fails_with(other, 2, "is not the adapter that it started from")


def rehearse(llama, tmp_path, **flags):
    dataset = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.sums(1))
    return tokenize_without_weights(
        Settings.from_flat({"base_model": llama, "dataset": dataset, "cache_dir": str(tmp_path), **flags})
    )


@pytest.mark.parametrize(
    ("template", "stop", "others"),
    [
        ("llama3_2", "<|eot_id|>", ["<|start_header_id|>", "<|end_header_id|>"]),
        ("gemma3", "<end_of_turn>", ["<start_of_turn>"]),
        ("phi3", "<|end|>", ["<|user|>", "<|assistant|>", "<|system|>"]),
        ("gptoss", "<|return|>", ["<|start|>", "<|message|>", "<|end|>", "<|channel|>", "<|call|>"]),
        ("glm4moe", "<|user|>", ["<|assistant|>", "<|system|>", "<|observation|>"]),
        ("qwen3", "<|im_end|>", []),
    ],
)
def test_a_templates_tokens_are_added_and_trained_and_one_ends_the_answer(
    llama, tmp_path, template, stop, others
):
    source, data = rehearse(llama, tmp_path, chat_template=template)
    assert set(source.template_tokens) == {stop, *others} - set(tiny.SPECIAL_TOKENS)
    assert source.tokenizer.convert_ids_to_tokens(source.named_token_ids) == list(source.template_tokens)
    assert source.tokenizer.decode(source.named_token_ids, skip_special_tokens=True) == ""
    stop_id = source.tokenizer.convert_tokens_to_ids(stop)
    assert stop_id in data.train[0].labels and stop_id in data.prompt_format.stop_token_ids


@pytest.mark.parametrize(
    "flags",
    [
        {"chat_template": "llama3_2", "train_tokens": "none"},
        {"chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }} DONE\n{% endfor %}"},
    ],
)
def test_an_ending_at_which_nothing_can_stop_is_refused_with_the_flag_that_adds_it(llama, tmp_path, flags):
    with pytest.raises(InputError, match="would never stop") as refusal:
        rehearse(llama, tmp_path, **flags)
    names = json.loads(re.search("--train_tokens '(.*)'", refusal.value.fix)[1])
    _, data = rehearse(llama, tmp_path, **flags | {"train_tokens": names})
    assert data.prompt_format.stop_token_ids[0] in data.train[0].labels


@pytest.mark.parametrize("rows", [259, 272])
def test_a_templates_new_ending_starts_as_eos(tmp_path, rows):
    model = tiny.save_tiny_model(tmp_path / "model", vocab_size=rows)
    source, _ = rehearse(model, tmp_path, chat_template="llama3_2", dtype="float32")
    model_planner = ModelPlanner(source, Ranks.alone(), trained=AdapterSettings())
    reader = model_planner.open_weights(model_planner.build(loadable=False))
    header, ending = source.tokenizer.convert_tokens_to_ids(["<|start_header_id|>", "<|eot_id|>"])
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        table = reader.read_tensor(name)
        assert table[ending].equal(table[2]) and not table[header].equal(table[2])
        middle = ending * table.shape[1] + 5
        assert torch.cat([reader.read(name, 0, middle), reader.read(name, middle, table.numel())]).equal(
            table.flatten()
        )
