import shutil

import pytest
from transformers import AutoTokenizer

from qlora_dist.checkpoint import format
from qlora_dist.errors import InputError
from qlora_dist.models.save import save_tokenizer
from tests.data.runs import TOOLS, assistant, call, trl_template, user
from tests.ranks import train
from tests.tiny import CHAT_TEMPLATE, write_jsonl

CHAT = {"messages": [user("q"), assistant("a")]}
WITH_TOOLS = {"messages": [user("q"), assistant("", tool_calls=[call(1, city="Oslo")])], "tools": TOOLS}
# Like many published ones, it fails without tools.
TOOL_USE = (
    "{% for tool in tools %}{{ tool | tojson }}{% endfor %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content }}{{ m.tool_calls | map(attribute='function') | list | tojson if m.tool_calls }}<|endoftext|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_a_name_gives_what_its_file_gives_and_a_file_wins(prepare, monkeypatch):
    assert prepare([CHAT], chat_template="chatml").fingerprint == prepare([CHAT]).fingerprint
    monkeypatch.chdir(prepare.folder)
    (prepare.folder / "qwen3").mkdir()
    by_name, by_file = (prepare([CHAT], chat_template=it) for it in ("qwen3", trl_template("qwen3")))
    assert by_name.prompt_format == by_file.prompt_format
    prepare.write("gemma", CHAT_TEMPLATE)
    assert prepare([CHAT], chat_template="gemma").prompt_format.chat_template == CHAT_TEMPLATE


@pytest.mark.parametrize(
    ("typed", "meant"), [("Qwen2.5", "qwen2_5"), ("llama3.jinja", "llama3"), ("?", "chatml")]
)
def test_an_unknown_name_lists_the_close_ones(prepare, typed, meant):
    with pytest.raises(InputError, match="nor a known name") as refusal:
        prepare([CHAT], chat_template=typed)
    assert meant in refusal.value.fix


def test_named_templates_are_picked_as_transformers_picks_them_also_once_saved(prepare):
    prepare.tokenizer.chat_template = {"default": CHAT_TEMPLATE, "tool_use": TOOL_USE}
    data = prepare([CHAT, WITH_TOOLS])
    save_tokenizer(prepare.folder / "saved", prepare.tokenizer, data.prompt_format.chat_template)
    saved = AutoTokenizer.from_pretrained(prepare.folder / "saved")
    for example, row in zip(data.train, (CHAT, WITH_TOOLS), strict=True):
        served = saved.apply_chat_template(row["messages"], tools=row.get("tools"))["input_ids"]
        assert example.input_ids.tolist() == served
        prompt = data.prompt_format.encode_prompt(saved, row)
        assert prompt == served[: (example.labels != -100).argmax()]
    assert saved.convert_ids_to_tokens(data.prompt_format.stop_token_ids) == ["<|im_end|>", "<|endoftext|>"]


@pytest.mark.slow
def test_a_run_and_its_merge_keep_the_named_templates(base, tmp_path):
    templates = {"default": CHAT_TEMPLATE, "tool_use": TOOL_USE}
    model = shutil.copytree(base["base_model"], tmp_path / "model")
    save_tokenizer(model, AutoTokenizer.from_pretrained(model), templates)
    flags = {"base_model": model, "dataset": write_jsonl(tmp_path / "rows.jsonl", [CHAT, WITH_TOOLS])}
    run = train(
        tmp_path / "run", **{**base, **flags, "max_steps": 3}, merge=True, save_steps=1, save_total_limit=1
    ).succeeded()
    assert "The saved tokenizer gives the ids that were trained on" in run.console
    for folder in (run.folder, run.folder / "merged", run.folder / "checkpoint-3"):
        assert AutoTokenizer.from_pretrained(folder).chat_template == templates
    assert format.find_checkpoint_damage(run.folder / "checkpoint-3") is None
    assert [it.name for it in run.folder.glob("checkpoint-*")] == ["checkpoint-3"]


def test_without_a_default_template_one_can_be_named(prepare):
    prepare.tokenizer.chat_template = {"brief": CHAT_TEMPLATE, "tool_use": TOOL_USE}
    assert len(prepare([WITH_TOOLS]).train) == 1
    with pytest.raises(InputError, match="brief, tool_use, but no default"):
        prepare([CHAT])
    assert prepare([CHAT], chat_template="brief").prompt_format.chat_template == CHAT_TEMPLATE


def test_a_rows_variables_go_over_the_runs(prepare, caplog):
    rows = [
        CHAT,
        *({**CHAT, "chat_template_kwargs": it} for it in ({"enable_thinking": True}, {"mood": "calm"})),
    ]
    data = prepare(rows, chat_template="qwen3", chat_template_kwargs={"enable_thinking": False})
    thinks = "<think>\n\n</think>\n\na<|im_end|>"
    assert [prepare.answers(it) for it in data.train] == [["a<|im_end|>"], [thinks], ["a<|im_end|>"]]
    assert "'mood', which the chat template never reads: 1." in caplog.text
    assert prepare.tokenizer.decode(data.prompt_format.encode_prompt(prepare.tokenizer, rows[1])).endswith(
        "assistant\n"
    )
    with pytest.raises(InputError, match=r"line 1.*\['messages'\]"):
        prepare([{**CHAT, "chat_template_kwargs": {"messages": "none"}}])


def test_a_variable_that_the_template_never_reads_is_refused_if_it_is_a_flag_or_holds_text(prepare):
    with pytest.raises(InputError, match="sets 'enable_thinkng', which the chat template never reads"):
        prepare([CHAT], chat_template="qwen3", chat_template_kwargs={"enable_thinkng": False})
    rows = [{**CHAT, "chat_template_kwargs": {"custom_instructions": "Answer in French."}}]
    with pytest.raises(InputError, match="--ignore_columns custom_instructions"):
        prepare(rows)
    assert prepare(rows, ignore_columns="custom_instructions").fingerprint == prepare([CHAT]).fingerprint
