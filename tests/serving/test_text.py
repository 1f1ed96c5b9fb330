"""A reply's text, reasoning and tool calls, however its tokens fall."""

import datetime
import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from qlora_dist.data.render.prompt_format import decode_completion
from qlora_dist.data.render.template import ChatTemplate, probe_tools, trl_templates, with_fixed_date
from qlora_dist.errors import InputError
from qlora_dist.generation.tool_calls import ToolCall, ToolCallParser, probe_tool_call_syntax
from qlora_dist.serving.choices import ReplySplitter, TextStream, token_bytes
from tests import tiny

ENDINGS = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|call|>", "<|tool_response>", "<|eot|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
TOOLS = {"get": {"properties": {"digits": {"type": "string"}}}, "get_all": {}}
CALLS = [
    ToolCall("get", {"text": 'a "b", it\'s\nc) 7', "digits": "7", "flag": True, "deep": {"e": ["f,g", 1.5]}}),
    ToolCall("get_all", {}),
]


def sentencepiece_like():
    words = ["\u2581", "\u2581a", "b", *(f"<0x{it:02X}>" for it in range(256))]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence(
        [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=core)


def streamed(stream, tokens):
    return [*(stream.add(it) for it in tokens if not stream.has_stopped), stream.finish()]


def test_pieces_add_up_to_what_generate_decodes_even_from_broken_bytes():
    tokenizer, rng = tiny.tiny_tokenizer(), random.Random(0)
    for _ in range(50):
        tokens = [rng.randrange(272) for _ in range(20)]
        assert "".join(streamed(TextStream(tokenizer, [70]), tokens)) == decode_completion(
            tokenizer, [70], tokens
        )


def test_a_character_comes_whole_and_a_word_keeps_its_space():
    tokenizer, euro = sentencepiece_like(), [3 + it for it in "€".encode()]
    tokens = [1, *euro, *euro, 0, 1, 2]
    assert [it for it in streamed(TextStream(tokenizer, euro * 2), tokens) if it] == [
        " a",
        "€",
        "€",
        " ",
        " a",
        "b",
    ]
    assert b"".join(token_bytes(tokenizer, it) for it in tokens) == " a€€  ab".encode()


@pytest.mark.parametrize(
    ("text", "expected"), [("1 EN ENEND 2", "1 EN EN"), ("1 ü\n\nEND", "1 ü"), ("1 EN", "1 EN"), ("END", "")]
)
def test_no_piece_and_no_scored_token_holds_part_of_a_stop_string(text, expected):
    tokenizer = tiny.tiny_tokenizer()
    stream, tokens = TextStream(tokenizer, [70], ["END", "\n\n"]), tokenizer.encode(text)
    assert "".join(streamed(stream, tokens)) == expected
    assert b"".join(token_bytes(tokenizer, it) for it in tokens[: len(stream.offsets)]) == expected.encode()
    assert stream.has_stopped == (text != expected)


def split(prompt, text, calls=None, is_cut=False):
    """The reasoning, the content and the calls, which must be the same in one piece and letter by letter."""
    found = []
    for pieces in ([text], list(text)):
        splitter = ReplySplitter(prompt, calls)
        parts = [*map(splitter.add, pieces), splitter.add("", is_last=True, is_cut=is_cut)]
        texts = ("".join(getattr(it, name) for it in parts) for name in ("reasoning", "content"))
        found.append((*texts, parts[-1].tool_calls))
    assert found[0] == found[1]
    return found[0]


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        ("", "<think>\nHm, so.\n</think>\n\nYes. ", "Hm, so.", "Yes. "),
        ("<think>\n", "Hm </t\n</think>Yes", "Hm </t", "Yes"),
        ("<think>\n", "Cut short", "Cut short", ""),
        ("", " <thin ice and <think>", "", " <thin ice and <think>"),
        ("", "<thi", "", "<thi"),
        ("", "<|channel>thought\nHm\n<channel|>Yes", "Hm", "Yes"),
        (
            "",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes",
            "Hm",
            "Yes",
        ),
    ],
)
def test_reasoning_is_split_off(prompt, text, reasoning, content):
    assert split(prompt, text) == (reasoning, content, [])


def template_of(name):
    text = with_fixed_date(trl_templates()[name].read_text(), datetime.date(2026, 1, 1))
    return ChatTemplate(text, {"bos_token": "<s>", "eos_token": "</s>"}, {})


@pytest.mark.parametrize(
    "name",
    [
        *(
            "qwen2_5",
            "qwen3",
            "qwen3_5_think",
            "qwen3_coder_v2",
            "llama3_1",
            "mistral_large_4",
            "gemma4",
            "gptoss",
        ),
        *("glm4moe", "deepseekv3_v5", "deepseekv4_1_flash", "lfm2_2_5", "lfm2_2_5_vl_v2", "olmo3_instruct"),
    ],
)
def test_the_calls_that_a_template_writes_are_parsed_back(name):
    template = template_of(name)
    syntax = probe_tool_call_syntax(template, ENDINGS)
    calls = CALLS[:1] if name in ("llama3_1", "gptoss") else CALLS
    listed = [{"id": "abc123xyz", "type": "function", "function": it._asdict()} for it in calls]
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": listed}]
    prompt = template.render(messages[:1], probe_tools(), as_prompt=True)
    reply = template.render(messages, probe_tools()).removeprefix(prompt)
    reply = min((reply.partition(it)[0] for it in ENDINGS), key=len)
    assert split(prompt, reply, ToolCallParser(syntax, TOOLS)) == ("", "", calls)
    assert reply.startswith(syntax.forced_start("get"))


def test_what_is_no_whole_call_of_a_known_tool_stays_text():
    parser = ToolCallParser(probe_tool_call_syntax(template_of("qwen2_5"), ENDINGS), TOOLS)
    call = '<tool_call>\n{"name": "get_all", "arguments": {}}\n</tool_call>'
    assert split("", f"Let me see.\n{call}", parser) == ("", "Let me see.", CALLS[1:])
    for text in (call.replace("get_all", "put"), call.replace("{}", "{a}"), "a <tool_call> b ", "a <tool"):
        assert split("", text, parser) == ("", text, [])
    assert split("", call[:-14], parser, is_cut=True) == ("", call[:-14], [])


@pytest.mark.parametrize("name", ["smollm2", "muse_glimmer"])
def test_a_template_whose_calls_cant_be_parsed_is_refused(name):
    with pytest.raises(InputError, match="can't be parsed back"):
        probe_tool_call_syntax(template_of(name), ENDINGS)
