"""The short way to render plain conversations, against transformers' renderer."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from qlora_dist.data.render.template import ChatTemplate, with_fixed_date
from tests.data.runs import DATE, TRL_TEMPLATES, assistant, user

TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma3", "gptoss", "phi3"])
def test_plain_conversations_render_as_in_transformers(name):
    text = with_fixed_date((TRL_TEMPLATES / f"{name}.jinja").read_text(), DATE)
    template = ChatTemplate(text, TOKENS, {})
    messages = [user(' "é" <b>\n'), assistant("<think>\na\n</think>\n\nb"), user("c"), assistant("d")]
    for count, as_prompt in ((3, True), (4, False)):
        (expected,), _ = render_jinja_template(
            [messages[:count]], chat_template=text, add_generation_prompt=as_prompt, **TOKENS
        )
        assert template.render(messages[:count], as_prompt=as_prompt) == expected
