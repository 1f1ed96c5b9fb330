"""Templates that pass every probe, and still lose something of a real row."""

import pytest

from qlora_dist.data.render.template import ChatTemplate
from qlora_dist.errors import InputError
from tests.data.runs import TOOLS, assistant, call, result, user

TEMPLATE = (
    "{{ (tools or []) | tojson | replace(lose, '') }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ (m.content ~ (m.tool_calls or '') | tojson if m.tool_calls else m.content) | replace(lose, '') }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ARGUMENTS = {"city": 'O"slo\n', "days": [{"from": 17}], "exact": True, "unit": None}
MESSAGES = [
    {"role": "system", "content": "Be brief. /no_think"},
    user("Rain today?"),
    assistant("", tool_calls=[call(1, **ARGUMENTS)]),
    result(1, '{"sky": "grå"}'),
    assistant("Wet."),
]
ROWS = [{"messages": MESSAGES, "tools": TOOLS}]


@pytest.mark.parametrize(
    ("lost", "what"),
    [
        ("/no_think", "the system prompt"),
        ("today", "a user's message"),
        ("grå", "a tool's result"),
    ],
)
def test_a_message_that_would_be_seen_in_part_is_refused(prepare, caplog, lost, what):
    flags = {"chat_template": TEMPLATE, "chat_template_kwargs": {"lose": lost}}
    with pytest.raises(InputError, match=f"line 1: .* would drop or change a part of {what}"):
        prepare(ROWS, **flags)
    prepare(ROWS, **flags, rules=2)
    assert f"drops or changes {what}: 1." in caplog.text


def test_what_the_template_shows_no_request_of_a_tools_schema_is_counted(prepare, caplog):
    prepare(ROWS, chat_template=TEMPLATE, chat_template_kwargs={"lose": "A city."})
    assert "drops or changes a tool's 'description': 1." in caplog.text


@pytest.mark.parametrize("lost", ["slo", "days", "17", "weather"])
def test_a_call_that_would_be_learned_in_part_is_refused(prepare, lost):
    with pytest.raises(InputError, match=f"would drop or change .*{lost}.* in a tool call of message 3"):
        prepare(ROWS, chat_template=TEMPLATE, chat_template_kwargs={"lose": lost})


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "llama3_1", "gptoss", "gemma4_v5", "lfm2_2_5"])
def test_escapes_and_other_spellings_are_no_loss(prepare, caplog, name):
    prepare(ROWS, chat_template=name)
    assert "drops or changes" not in caplog.text


def test_the_renderings_do_not_grow_with_the_answers_in_a_row(prepare, monkeypatch):
    rendered = []
    render = ChatTemplate.render

    def counted(self, messages, *tools, **options):
        rendered.append(len(messages))
        return render(self, messages, *tools, **options)

    monkeypatch.setattr(ChatTemplate, "render", counted)
    data = prepare([{"messages": [user("q"), *(assistant(f"a{n}") for n in range(4999))]}])
    assert prepare.answers(data.train[0]) == [f"a{n}<|im_end|>" for n in range(4999)]
    assert sum(rendered) < 5 * 5000
