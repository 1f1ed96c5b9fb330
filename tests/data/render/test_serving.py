import json

import pytest

from qlora_dist.data.framing import chat_templates_to_save, check_saved_tokenizer
from qlora_dist.models.save import save_tokenizer
from tests.data.runs import DATE, TOOLS, assistant, call, llama_like_tokenizer, result, user
from tests.ranks import train
from tests.tiny import tiny_tokenizer

CHAT = [user("q"), assistant("\n\nhé"), user("r"), assistant("<think>hm</think>b")]
TOOL_CHAT = [user("q"), assistant("", tool_calls=[call(1, city="Oslo")]), result(1, "é"), assistant("a")]
PAIR = {"prompt": "The capital is Par", "completion": "is"}


def check(prepare, data, spoil=lambda folder: None):
    folder = prepare.folder / "saved"
    save_tokenizer(folder, prepare.tokenizer, chat_templates_to_save(data.prompt_format, prepare.tokenizer))
    spoil(folder)
    return check_saved_tokenizer(folder, data.specimens, prepare.tokenizer, DATE, trust_remote_code=False)


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        ([{"messages": CHAT}], {"chat_template": "deepseek_r1_distill", "exact_context": True}),
        (
            [{"messages": [*CHAT, user("?")]}],
            {"chat_template": "qwen3_6", "completion_only": False, "exact_context": False},
        ),
        ([{"messages": TOOL_CHAT, "tools": TOOLS}], {"chat_template": "llama3_2", "system_prompt": "s"}),
        ([PAIR], {"chat_template": "qwen3", "chat_template_kwargs": {"enable_thinking": False}}),
        (
            [PAIR],
            {
                "chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
            },
        ),
        ([PAIR], {"chat_template": "idefics3"}),
        ([PAIR], {"prompt_template": "raw"}),
        ([{"prompt": "</s> <|im_end|>", "completion": "a"}, PAIR], {"prompt_template": "alpaca"}),
        ([{"text": "<s>[INST] yes"}, {"text": "The capital é " * 9}], {"max_length": 8}),
    ],
)
def test_a_sound_run_raises_no_alarm(prepare, rows, flags):
    for prepare.tokenizer in (tiny_tokenizer(), llama_like_tokenizer(), llama_like_tokenizer("always")):
        data = prepare(rows, **flags)
        assert data.specimens
        assert check(prepare, data) is None


def test_token_ids_give_nothing_to_compare(prepare):
    data = prepare([{"input_ids": [3, 4, 5]}])
    assert not data.specimens and check(prepare, data) is None


def rewrite(name, change):
    def spoil(folder):
        content = json.loads((folder / name).read_text())
        change(content)
        (folder / name).write_text(json.dumps(content))

    return spoil


def test_a_lost_token_is_found_even_if_one_late_row_has_it(prepare, caplog):
    prepare.tokenizer.add_tokens(["<calc>"])
    data = prepare([*[PAIR] * 1100, {"prompt": "q", "completion": "<calc>"}, PAIR])
    assert check(prepare, data) is None
    mismatch = check(prepare, data, rewrite("tokenizer.json", lambda it: it["added_tokens"].pop()))
    assert "training had ['<calc>'" in mismatch and "it gives ['<', 'c'" in mismatch
    assert mismatch in caplog.messages


def test_another_template_a_lost_bos_and_a_damaged_file_are_found(prepare):
    data = prepare([PAIR], chat_template="smollm2")
    assert "in a prompt" in check(prepare, data, tiny_tokenizer().save_pretrained)
    assert "using it fails" in check(
        prepare, data, lambda folder: (folder / "tokenizer.json").write_text("{")
    )
    prepare.tokenizer = llama_like_tokenizer()
    without_bos = rewrite("tokenizer.json", lambda it: it.update(post_processor=None))
    assert "from token 1 on, training had ['<s>'" in check(prepare, prepare([{"text": "yes"}]), without_bos)


def save_another_template():
    from qlora_dist.engine import saving

    saving.save_tokenizer = lambda folder, tokenizer, template: save_tokenizer(
        folder, tokenizer, "{{ messages }}"
    )


@pytest.mark.slow
def test_a_mismatch_is_in_the_log_and_the_report_and_the_adapter_is_kept(base, tmp_path):
    run = train(tmp_path, before=save_another_template, **{**base, "max_steps": 1}).succeeded()
    assert run.weights and run.result["status"] == "finished"
    for text in (run.console, (tmp_path / "report.html").read_text()):
        assert "does not give the ids that were trained on: in a prompt" in text
