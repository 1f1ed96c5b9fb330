"""Rollouts with tools: the sampled ids are trained on, and the results between them are masked."""

import random

import pytest
from transformers import AutoTokenizer
from transformers.utils import get_json_schema

import qlora_dist
from qlora_dist import InputError
from qlora_dist.data.render.prompt_format import PromptFormat
from qlora_dist.data.render.template import choose_templates
from qlora_dist.engine.core import EngineCore
from qlora_dist.generation.tool_calls import ToolCall
from qlora_dist.rl.tools import Toolbox, ToolResult, call_message, result_messages
from tests import tiny
from tests.rl import rewards
from tests.rl.conftest import assert_same_run, completions, grpo, named

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }} {{ tool.function.description }}"
    " {{ tool.function.parameters.properties | list }}]{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<c>{{ call.function.name }}{{ call.function.arguments | tojson }}</c>"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def calling(flags, tmp_path_factory):
    """The flags of a run on a model that answers at once, or looks up `a` or `b`. Only `a` is there."""
    folder, rng = tmp_path_factory.mktemp("calling"), random.Random(0)

    def conversation():
        calls = [ToolCall("look", {"key": rng.choice("ab")})]
        turns = [
            call_message("", calls),
            *result_messages(calls, [ToolResult(rng.choice(["7<|im_end|>", "{'error': \"'no'\"}"]))]),
        ]
        turns = [
            {key: it for key, it in turn.items() if key not in ("name", "tool_call_id")} for turn in turns
        ]
        asked = {"role": "user", "content": rng.choice("xyz")}
        return [asked, *turns * (rng.random() < 0.7), {"role": "assistant", "content": "done"}]

    rows = [{"messages": conversation(), "tools": [get_json_schema(rewards.look)]} for _ in range(32)]
    qlora_dist.finetune(
        flags["base_model"],
        tiny.write_jsonl(folder / "sft.jsonl", rows),
        output_dir=folder / "model",
        chat_template=TEMPLATE,
        lora_r=0,
        learning_rate=5e-3,
        max_steps=120,
        global_batch_size=8,
        save_strategy="no",
        **{name: flags[name] for name in ("cache_dir", "dtype")},
    )
    prompts = tiny.write_jsonl(folder / "prompts.jsonl", [{"prompt": it} for it in "xyz"])
    return flags | {
        "base_model": str(folder / "model"),
        "quantization": "none",
        "dataset": prompts,
        "eval_dataset": prompts,
        "tools": named("look"),
        "reward_funcs": named("looked"),
        "num_generations": 8,
        "max_completion_length": 80,
    }


def finetune(folder, **flags):
    return qlora_dist.finetune(
        objective="grpo", output_dir=folder, **{k: v for k, v in flags.items() if v is not None}
    )


@pytest.mark.exhaustive
def test_only_the_sampled_ids_are_trained_on_and_the_task_is_learned(calling, tmp_path, monkeypatch):
    trained, backward = [], EngineCore.forward_backward

    def keeping(engine, objective, groups, *others, **more):
        trained.extend(group.examples[0] for group in groups)
        return backward(engine, objective, groups, *others, **more)

    monkeypatch.setattr(EngineCore, "forward_backward", keeping)
    result = finetune(
        tmp_path,
        **calling
        | {
            "max_steps": 16,
            "lr_scheduler_type": "constant_with_warmup",
            "learning_rate": 3e-3,
            "lora_r": 16,
            "save_strategy": "no",
        },
    )
    lines = [it for it in result.history if "reward" in it]
    # So small a model misspells about a sixth of its sampled calls however long it trains, and none of its greedy ones.
    first, last = (sum(it["reward"] for it in part) / 4 for part in (lines[:4], lines[-4:]))
    assert last > first + 0.4 and result.eval_metrics["reward"] == 1
    assert 0 < lines[0]["tools/failure_frequency"] < 1 and lines[0]["tools/call_frequency"] > 0.3
    assert max(it.get("sampling_logp_difference", 0) for it in lines) < 1e-3

    tokenizer = AutoTokenizer.from_pretrained(calling["base_model"])
    found = {
        (tokenizer.decode(ids[labels >= 0]), tokenizer.decode(ids[labels < 0]).partition("assistant\n")[2])
        for ids, labels in trained
    }
    call = '<c>look{"key": "a"}</c><|im_end|>done<|im_end|>'
    assert (call, "\n<|im_start|>tool\n7<|im_end|><|im_end|>\n<|im_start|>assistant\n") in found
    # The special token that the result spells out is text.
    ids = next(ids for ids, labels in trained if tokenizer.decode(ids[labels >= 0]) == call)
    assert ids.tolist().count(tokenizer.eos_token_id) == 4


def test_a_result_that_would_pass_the_limit_ends_the_rollout(calling, tmp_path):
    result = finetune(
        tmp_path, **calling | {"max_steps": 1, "max_completion_length": 40, "eval_dataset": None}
    )
    calls = [it for it in completions(tmp_path) if "</c>" in it["completion"]]
    assert calls and not any(it["stopped"] or "tool" in it["completion"] for it in calls)
    assert result.history[0]["completions/max_length"] <= 40


@pytest.mark.exhaustive
def test_two_ranks_share_the_calls_and_give_the_same_run(calling, tmp_path):
    flags = calling | {"max_steps": 2}
    expected = grpo(tmp_path / "one", **flags).succeeded()
    assert_same_run(grpo(tmp_path / "two", 2, **flags, strategy="zero3"), expected)
    assert min(expected.column("tools/call_frequency")) > 0


def test_a_template_with_no_tools_and_a_tool_with_no_description_are_refused(flags, tmp_path):
    with pytest.raises(InputError, match="tool"):
        finetune(tmp_path, **flags, tools=rewards.look)
    with pytest.raises(InputError, match="The tool constant can't be described"):
        finetune(tmp_path, **flags, tools=rewards.constant)


@pytest.mark.parametrize(
    "name",
    [
        "qwen2_5",
        "qwen3",
        "qwen3_coder",
        "qwen3_5_nothink",
        "llama3_1",
        "glm4moe",
        "mistral_large_4",
        "gptoss",
    ],
)
def test_results_are_spelled_as_in_the_templates_own_conversation(name):
    tokenizer = tiny.tiny_tokenizer()
    tags = ["<|eot_id|>", "<|observation|>", "<|user|>", "<|call|>", "<|return|>", "<|end|>"]
    tokenizer.add_special_tokens({"additional_special_tokens": tags})
    tokenizer.chat_template = choose_templates(name, None, has_bos=False)
    renderer = PromptFormat.default(tokenizer).renderer(tokenizer, None)
    toolbox = Toolbox({"look": rewards.look}, renderer)
    calls, results = [ToolCall("look", {"key": "a"})], [ToolResult("found")]
    messages = [{"role": "user", "content": "?"}, call_message("", calls), *result_messages(calls, results)]
    whole = tokenizer.apply_chat_template(
        messages, tools=[get_json_schema(rewards.look)], add_generation_prompt=True, return_dict=False
    )
    ids = toolbox.encode_results(calls, results)
    assert whole[-len(ids) :] == ids and "found" in tokenizer.decode(ids)
    assert whole[-len(ids) - 1] in renderer.stop_token_ids()
