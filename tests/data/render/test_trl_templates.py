"""Our masks, made from a family's own template, against the generation markers of TRL's twin for training."""

import datetime
from collections import Counter

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from qlora_dist.data.parse.shapes import RowSchema
from qlora_dist.data.parse.values import BadRow
from qlora_dist.data.render.prompt_format import PromptFormat, PromptRenderer
from qlora_dist.data.render.tokens import SpanTokenizer
from tests.data.runs import TOOLS, TRL_TEMPLATES, assistant, call, llama_like_tokenizer, result, user

FAMILIES = sorted(
    path.name.removesuffix("_training.jinja") for path in TRL_TEMPLATES.glob("*_training.jinja")
)
ASK = [user("Rain?"), assistant("", tool_calls=[call(1, city="Oslo")])]
ASK_TWO = [user("Rain?"), assistant("", tool_calls=[call(1, city="Oslo"), call(2, city="Rome")])]
CONVERSATIONS = {
    "single turn": ([user("Hi?"), assistant("Hello.")], None),
    "several turns": ([user("Hi?"), assistant("Hello."), user("Echo"), assistant("Echo")], None),
    "many turns": ([it for n in range(11) for it in (user(f"{n}?"), assistant(f"{n}!"))], None),
    "system": ([{"role": "system", "content": "Be brief."}, user("Hi?"), assistant("Hello.")], None),
    "ends in a question": ([user("Hi?"), assistant("Hello."), user("More?")], None),
    "tool call": (ASK, TOOLS),
    "ends in a result": ([*ASK, result(1, "rain")], TOOLS),
    "tool result": ([*ASK, result(1, "rain"), assistant("Wet."), user("Thanks"), assistant("Bye.")], TOOLS),
    "two calls": ([*ASK_TWO, result(1, "rain"), result(2, "sun"), assistant("Both.")], TOOLS),
}


@pytest.fixture(scope="module")
def vocabulary():
    tokenizer = llama_like_tokenizer()
    tokenizer.add_tokens(["<|user|>", "<|observation|>"], special_tokens=True)  # these end GLM's turns
    return SpanTokenizer(tokenizer)


def characters(text, spans):
    """The supervised positions, less the whitespace that ends each run of them."""
    positions = {position for start, end in spans for position in range(start, end)}
    for position in sorted(positions, reverse=True):
        if text[position].isspace() and position + 1 not in positions:
            positions.remove(position)
    return positions


def compare(family, vocabulary, **variables):
    """For each conversation: "equal", "masks differ", "texts differ", or why it is refused."""
    own, twin = ((TRL_TEMPLATES / f"{family}{end}.jinja").read_text() for end in ("", "_training"))
    today = datetime.date.today().isoformat()
    formatter = PromptRenderer(
        PromptFormat(chat_template=own, date=today, chat_template_kwargs=variables), vocabulary
    )
    verdicts = {}
    for name, (messages, tools) in CONVERSATIONS.items():
        row = {"messages": messages, "tools": tools}
        try:
            (ours,) = formatter.render_examples(
                row, RowSchema("conversation", "messages"), "chat", None, Counter()
            )
        except BadRow as refusal:
            verdicts[name] = refusal.cause
            continue
        spelled = [formatter.chat.masker_for_row().template.adapt_messages(messages)]
        options = {
            "tools": tools,
            "return_assistant_tokens_mask": True,
            **vocabulary.named_tokens,
            **variables,
        }
        (text,), (spans,) = render_jinja_template(spelled, chat_template=twin, **options)
        if not ours.text.startswith(text.rstrip()):
            verdicts[name] = "texts differ"
        else:
            # TRL gives the prompt both line breaks of an empty block. Inference gives it only the first.
            spans = [(start - text.endswith("<think>\n\n", 0, start), end) for start, end in spans]
            same = characters(ours.text, ours.supervised) == characters(text, spans)
            verdicts[name] = "equal" if same else "masks differ"
    return verdicts


@pytest.mark.parametrize("family", FAMILIES)
def test_masks_equal_the_marked_twins(family, vocabulary):
    verdicts = compare(family, vocabulary)
    assert verdicts["single turn"] in ("equal", "texts differ")
    assert verdicts["several turns"] in ("equal", "texts differ")
    for verdict in verdicts.values():
        # A refusal must come from what the template cannot show, never from not finding an answer.
        assert verdict in ("equal", "texts differ") or verdict.startswith("The chat template ")


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3_8", "nemotron_3_nano", "gemma4_v5"])
def test_the_comparison_reaches_every_kind_of_conversation(family, vocabulary):
    assert set(compare(family, vocabulary, enable_thinking=False).values()) == {"equal"}
