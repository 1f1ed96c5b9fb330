"""What a run saves frames a request as training did, and a later run inherits that."""

import json
import shutil

import jinja2
import pytest
from transformers import AutoTokenizer, pipeline

from qlora_dist.data.framing import chat_templates_to_save, prompt_defaults_of
from qlora_dist.data.render.template import trl_templates, with_fixed_date
from qlora_dist.errors import InputError
from tests import tiny
from tests.data.runs import DATE, assistant, llama_like_tokenizer, user
from tests.ranks import command, train
from tests.runtime import faults
from tests.sweeps import sweep

ADA = """You are "Ada" {{ 7 * 7 }} {% endif %} #} it's \\n\n\té 🙂."""
PAIR = {"prompt": "Who?", "completion": "Me."}


def system(text):
    return {"role": "system", "content": text}


def served(prepare, data, messages, **variables):
    """The ids that plain transformers makes of a request."""
    template = with_fixed_date(chat_templates_to_save(data.prompt_format, prepare.tokenizer), DATE)
    return prepare.tokenizer.apply_chat_template(
        messages, chat_template=template, add_generation_prompt=True, return_dict=False, **variables
    )


def prompt_of(data):
    ids, labels = data.train[0]
    return ids[: (labels != -100).argmax()].tolist()


NAMES = [it for it in trl_templates() if not it.endswith("_training")]


@pytest.mark.parametrize(
    "name", sweep(NAMES, ["qwen3", "llama3_2", "gemma3", "gptoss", "smollm2", "idefics3"])
)
def test_a_users_turn_alone_gets_the_trained_prompt_and_a_request_may_override(prepare, name):
    has_switch = "enable_thinking" in trl_templates()[name].read_text()
    flags = {
        "chat_template": name,
        "chat_template_kwargs": {"enable_thinking": False} if has_switch else None,
    }
    try:
        data = prepare([PAIR], **flags, system_prompt=ADA)
    except InputError as refusal:
        pytest.skip(f"The template takes no system prompt: {refusal.cause}")
    spell = data.sources[0].converter.formatter.chat.masker_for_row().template.adapt_messages
    assert served(prepare, data, spell([user("Who?")])) == prompt_of(data)
    own = {"enable_thinking": True} if has_switch else {}
    other = prepare([PAIR], chat_template=name, chat_template_kwargs=own, system_prompt="Be Bob.")
    assert served(prepare, data, spell([system("Be Bob."), user("Who?")]), **own) == prompt_of(other)


@pytest.mark.parametrize(
    "style", ["alpaca", "raw", "Q {{%: {prompt}\\nA: {completion} END", "[{system}] {prompt}:"]
)
@pytest.mark.parametrize("make_tokenizer", [tiny.tiny_tokenizer, llama_like_tokenizer])
def test_a_prompt_template_becomes_the_chat_template(prepare, style, make_tokenizer):
    prepare.tokenizer = make_tokenizer()
    for text in (None, ADA):
        data = prepare([PAIR], prompt_template=style, system_prompt=text)
        assert served(prepare, data, [user("Who?")]) == data.prompt_format.encode_prompt(
            prepare.tokenizer, "Who?"
        )
    other = prepare([PAIR], prompt_template=style, system_prompt="Be Bob.")
    assert served(prepare, data, [system("Be Bob."), user("Who?")]) == other.prompt_format.encode_prompt(
        prepare.tokenizer, "Who?"
    )
    if make_tokenizer is tiny.tiny_tokenizer:
        assert served(prepare, data, [user("Who?")]) == prompt_of(data)
        assert served(prepare, data, [user("Who?"), assistant("Me.")]) == data.train[0].input_ids.tolist()


@pytest.mark.parametrize("columns", [("title", "body", "tag"), ("context", "question", "answer")])
def test_a_format_of_several_fields_takes_only_prompts_that_are_filled_in(prepare, columns):
    style = "Title: {{{}}}\nBody: {{{}}}\nTag: {{{}}}".format(*columns)
    data = prepare([dict(zip(columns, "TBx", strict=True))], prompt_template=style, system_prompt="Sort.")
    assert served(prepare, data, [user("Title: T\nBody: B\nTag: ")]) == prompt_of(data)
    with pytest.raises(jinja2.TemplateError, match="Send one that is filled in"):
        served(prepare, data, [user("B")])


def test_what_every_row_has_is_a_default_too(prepare):
    row = {**PAIR, "system": ADA, "chat_template_kwargs": {"enable_thinking": False}}
    data = prepare([row, row], chat_template="qwen3")
    assert served(prepare, data, [user("Who?")]) == prompt_of(data)
    assert data.prompt_format.encode_prompt(prepare.tokenizer, "Who?") == prompt_of(data)
    varied = prepare([row, PAIR], chat_template="qwen3").prompt_format
    assert chat_templates_to_save(varied, prepare.tokenizer) == varied.chat_template


def test_the_template_stays_as_it_is_where_the_run_framed_nothing(prepare):
    framed = {"prompt": "<|im_start|>user\nWho?<|im_end|>\n<|im_start|>assistant\n", "completion": "Me."}
    path = prepare.write("pairs.jsonl", [PAIR])
    for rows, flags in [
        ([PAIR], {}),
        ([PAIR], {"system_prompt": "null"}),
        ([{"text": "Prose."}], {}),
        ([framed], {}),
        ([framed], {"prompt_template": "raw"}),
        ([{"path": path, "system_prompt": ADA}, {"path": path}], {}),
    ]:
        assert (
            chat_templates_to_save(prepare(rows, **flags).prompt_format, prepare.tokenizer)
            == tiny.CHAT_TEMPLATE
        )


@pytest.mark.parametrize(
    "flags",
    [
        {"system_prompt": ADA},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"prompt_template": "alpaca", "system_prompt": ADA},
        {"prompt_template": "Q {{: {question}\\nA: {answer} END"},
    ],
)
def test_a_later_run_inherits_the_framing_on_other_columns_and_hands_it_on(prepare, flags):
    prepare.tokenizer.chat_template = trl_templates()["qwen3"].read_text()
    rows = [{"question": "Who?", "answer": "Me."}]
    first = prepare(rows, **flags)
    inherited = prompt_defaults_of(first.prompt_format)
    assert prepare(rows, inherited=inherited).fingerprint == first.fingerprint
    prose = prepare([{"text": "Prose."}], inherited=inherited)
    pairs = prepare(
        [{"prompt": "Who?", "chosen": "Me.", "rejected": "No."}], inherited=inherited, objective="dpo"
    )
    assert pairs.train[0].input_ids.tolist() == first.train[0].input_ids.tolist()
    for later in (prose, pairs):
        assert served(prepare, later, [user("Who?")]) == prompt_of(first)
        assert (
            prepare([PAIR], inherited=prompt_defaults_of(later.prompt_format)).fingerprint
            == first.fingerprint
        )
    off = {"system_prompt": "null", "chat_template_kwargs": {}, "prompt_template": "chat"}
    assert prepare(rows, inherited=inherited, **off).fingerprint == prepare(rows).fingerprint


def test_a_rows_own_system_prompt_goes_over_an_inherited_one(prepare):
    rows = [{**PAIR, "system": "Be Bob."}, PAIR]
    shown = prepare.marked(rows, inherited={"system_prompt": "Be Ada."})
    assert [("Bob" in it, "Ada" in it) for it in shown] == [(True, False), (False, True)]
    shown = prepare.marked(
        rows, inherited={"system_prompt": "Be Ada."}, prompt_template="[{system}] {prompt}"
    )
    assert [it[:9] for it in shown] == ["[Be Bob.]", "[Be Ada.]"]


@pytest.mark.slow
def test_every_saved_folder_and_every_command_frames_a_request_once(base, tmp_path):
    flags = {**base, "max_steps": 2, "quantization": "none"}
    run = train(tmp_path / "run", **flags, system_prompt=ADA, merge=True).succeeded().folder
    expected = tiny.tiny_tokenizer().apply_chat_template(
        [system(ADA), user("Who?")], add_generation_prompt=True, tokenize=False
    )
    for folder in (run, run / "best", run / "checkpoint-2", run / "merged"):
        saved = AutoTokenizer.from_pretrained(folder)
        assert (
            saved.apply_chat_template([user("Who?")], add_generation_prompt=True, tokenize=False) == expected
        )

    asked = {"prompt": "Who?", "max_new_tokens": 6, "json": True}
    ours = json.loads(command("generate", base_model=run / "merged", **asked).succeeded().stdout)
    [theirs] = pipeline("text-generation", str(run / "merged"), dtype="float32")(
        [user("Who?")], max_new_tokens=6, do_sample=False
    )
    assert (ours["prompt"], ours["answer"]) == (expected, theirs["generated_text"][-1]["content"])
    bare = command("generate", adapter=run, **asked, system_prompt="null").succeeded()
    assert "system" not in json.loads(bare.stdout)["prompt"]

    data = {"dataset": base["eval_dataset"], "cache_dir": base["cache_dir"], "json": True}
    framed, bare = (
        command("evaluate", adapter=run, **data, system_prompt=it).succeeded() for it in (None, "null")
    )
    assert "--system_prompt null turns it off" in framed.console and "turns it off" not in bare.console
    assert json.loads(framed.stdout)["eval_loss"] != json.loads(bare.stdout)["eval_loss"]

    def first_example(**own):
        return json.loads(command("inspect", **data, **own).succeeded().stdout)["examples"][0]

    with_ada = first_example(base_model=base["base_model"], system_prompt=ADA)
    assert first_example(base_model=run / "merged") == with_ada
    assert first_example(base_model=run / "merged", system_prompt="null") == first_example(
        base_model=base["base_model"]
    )

    later = {**flags, "init_adapter": run}
    train(tmp_path / "later", **later, before=faults.stop_in_update(2))
    shutil.rmtree(run)
    train(tmp_path / "later", **later).succeeded()
    assert first_example(base_model=base["base_model"], init_adapter=tmp_path / "later") == with_ada
