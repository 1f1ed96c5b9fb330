"""`qlora_dist.Engine` in one process: its numbers against plain peft, its files, and its refusals."""

import json
import math

import pytest
import torch
from datasets import Dataset
from pandas import DataFrame
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file

import qlora_dist
from qlora_dist import InputError
from qlora_dist.engine.core import EngineCore
from qlora_dist.engine.forward import LogProbModel
from qlora_dist.models.replica import DecodingReplica
from tests import reference as plain
from tests import tiny
from tests.engine.loops import (
    SHARED,
    check_sgd_step,
    make_examples,
    one_sgd_step,
    own_loss,
    plain_log_probs,
)
from tests.export.adapters import load_merged, peft_adapter
from tests.families import save_family
from tests.sweeps import sweep
from tests.vision.models import save_seeing_model

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "Add 1, 2."}]


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, peft_adapter(folder, llama, quantization="nf4")


@pytest.fixture(scope="module")
def frozen(llama, adapter):
    """An engine that no test steps."""
    with qlora_dist.Engine(llama, init_adapter=adapter[0], dtype="float32", max_length=128) as engine:
        yield engine


@pytest.mark.parametrize(
    ("flags", "lora"),
    sweep(
        [
            ({}, {}),
            ({"fast_path": False}, {}),
            ({"gradient_checkpointing": True, "per_device_batch_size": 1}, {"use_dora": True}),
        ],
        usual=[({}, {})],
    ),
)
def test_the_gradient_of_a_callers_loss_is_plain_pefts(llama, tmp_path, flags, lora):
    model = peft_adapter(tmp_path / "first", llama, quantization="nf4", **lora)
    returned = one_sgd_step(
        {"base_model": llama, "init_adapter": tmp_path / "first", **flags}, tmp_path / "last"
    )
    check_sgd_step(model, [returned], tmp_path / "last")


def test_so_is_that_of_a_full_fine_tune_whose_head_is_trained(llama, tmp_path):
    returned = one_sgd_step({"base_model": llama, "lora_r": 0}, tmp_path)
    check_sgd_step(plain.load_base(llama, quantization="none"), [returned], tmp_path)


@pytest.mark.parametrize(
    ("family", "flags"),
    sweep(
        [
            ("llama", {"train_tokens": "<|im_end|>"}),
            ("llama", {"lora_modules_to_save": "lm_head,norm"}),
            ("mixtral", {}),
        ],
        usual=[("llama", {"train_tokens": "<|im_end|>"})],
    ),
)
def test_without_the_adapter_nothing_that_was_trained_is_left(tmp_path, family, flags):
    engine = qlora_dist.Engine(save_family(tmp_path, family), dtype="float32", lora_r=4, **flags)
    examples = engine.encode(tiny.sums(3))
    before = engine.log_probs(examples)
    for _ in range(2):
        engine.forward_backward(examples)
        engine.optim_step(1e-2)
        trained = engine.log_probs(examples)
        torch.testing.assert_close(engine.log_probs(examples, adapter=False), before, atol=1e-5, rtol=0)
        torch.testing.assert_close(engine.log_probs(examples), trained, atol=0, rtol=0)
    assert sum(map(sum, trained)) > sum(map(sum, before)) + 1


def test_encode_supervises_what_sft_does(frozen, base):
    expected = plain.encode(base["base_model"], base["dataset"])
    for example, (ids, prompt) in zip(frozen.encode(tiny.sums(23)), expected, strict=True):
        assert example["input_ids"][:-1] == ids.tolist()
        assert example["weights"] == [0] * prompt + [1] * (len(ids) - prompt) + [0]
    with pytest.raises(InputError, match=r"rows\[1\].*128"):
        frozen.encode([*tiny.sums(1), {"prompt": "Count.", "completion": "1 " * 200}])


def test_examples_may_be_tensors_tuples_or_have_nothing_to_score(frozen, adapter):
    first, second = make_examples(2)
    as_tensors = {name: torch.tensor(first[name]) for name in ("input_ids", "weights")}
    silent = {"input_ids": [5, 6, 7], "weights": [1, 0, 0]}
    one, pair, none, alone, unweighted = frozen.log_probs(
        [as_tensors, (first, second), silent, {"input_ids": [5], "weights": [1]}, {"input_ids": SHARED}]
    )
    expected = [
        plain_log_probs(adapter[1], it)
        for it in (first, first, second, {"input_ids": SHARED, "weights": [1] * 40})
    ]
    torch.testing.assert_close([one, *pair, unweighted], expected, atol=1e-4, rtol=0)
    assert (none.tolist(), alone.tolist(), frozen.log_probs([])) == ([0, 0, 0], [0], [])


def test_samples_have_the_models_log_probs_and_depend_only_on_seed_prompt_and_number(frozen, adapter, llama):
    [[greedy]] = frozen.sample([CHAT], temperature=0, max_new_tokens=6)
    assert [greedy.text] == plain.greedy_answers(adapter[1], llama, ["Add 1, 2."], 6)

    options = {"max_new_tokens": 6, "temperature": 1.3, "seed": 1}
    _, samples = frozen.sample([CHAT, SHARED], num_samples=3, **options)
    ids = [sample.token_ids for sample in samples]
    assert len(set(map(tuple, ids))) == 3
    assert [it.token_ids for [it] in frozen.sample([SHARED, SHARED], **options)] == ids[:2]
    assert frozen.sample([SHARED], **options | {"seed": 2})[0][0].token_ids != ids[0]
    assert frozen.sample([SHARED], max_new_tokens=6) != frozen.sample([SHARED], max_new_tokens=6)
    for sample in samples:
        example = {"input_ids": SHARED + sample.token_ids, "weights": [1] * (40 + len(sample.token_ids))}
        assert sample.log_probs == pytest.approx(plain_log_probs(adapter[1], example)[40:].tolist(), abs=1e-4)


def test_a_loop_teaches_a_reply_that_peft_merge_and_generate_all_give(llama, tmp_path):
    engine = qlora_dist.Engine(
        llama, dtype="float32", lora_modules_to_save="lm_head", system_prompt="Be brief."
    )
    examples = engine.encode([{"prompt": "Add 1, 2.", "completion": "3!"}])
    folder = tmp_path / "adapter"
    for step in range(25):
        engine.forward_backward(examples)
        engine.optim_step(1e-2)
        if step % 12 == 0:
            engine.save(folder)
            (folder / "notes.txt").write_text("mine")
    [[sample]] = engine.sample([CHAT], temperature=0)
    assert (sample.text, sample.stopped, sample.token_ids[-1]) == ("3!", True, engine.tokenizer.eos_token_id)
    assert (folder / "notes.txt").exists() and not list(folder.glob("replaced*"))

    expected = engine.log_probs(examples)
    model = PeftModel.from_pretrained(plain.load_base(llama), folder)
    torch.testing.assert_close([plain_log_probs(model, examples[0])], expected, atol=1e-4, rtol=0)
    assert qlora_dist.generate(folder, "Add 1, 2.")[0].answer == "3!"
    qlora_dist.merge(folder, tmp_path / "merged", dtype="float32")
    merged = load_merged(tmp_path / "merged")
    torch.testing.assert_close([plain_log_probs(merged, examples[0])], expected, atol=1e-3, rtol=0)
    assert engine.log_probs(examples)[0].equal(expected[0])


def test_what_the_last_rows_had_in_common_is_not_saved_as_a_default(frozen, tmp_path):
    frozen.encode(
        [
            {
                "messages": [
                    {"role": "system", "content": "Pirate."},
                    *CHAT,
                    {"role": "assistant", "content": "3"},
                ]
            }
        ]
    )
    frozen.save(tmp_path)
    assert "Pirate" not in "".join(path.read_text() for path in tmp_path.glob("*.j*"))


def test_a_table_gives_the_examples_of_its_rows(tmp_path):
    def row(**properties):
        tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}
        return {"messages": [*CHAT, {"role": "assistant", "content": "3"}], "tools": [tool]}

    base = tiny.save_tiny_model(tmp_path, max_position_embeddings=2048)
    engine = qlora_dist.Engine(base, dtype="float32", chat_template="qwen2_5")
    rows = [row(city={"type": "string"}), row(year={"type": "integer"})]
    assert engine.encode(Dataset.from_list(rows)) == engine.encode(DataFrame(rows)) == engine.encode(rows)


def test_a_wrong_keyword_keeps_the_gradient_and_zero_grad_drops_it(frozen):
    frozen.forward_backward(make_examples(1))
    with pytest.raises(TypeError, match="top_k"):
        frozen.sample([SHARED], top_k=5)
    assert all(tensor.grad is not None for tensor in frozen._core.trainable.values())
    frozen.zero_grad()
    assert frozen.step == 0 and all(tensor.grad is None for tensor in frozen._core.trainable.values())


def test_samples_with_an_image_can_be_trained_on(tmp_path):
    base = save_seeing_model(tmp_path / "base", "qwen3_vl")
    engine = qlora_dist.Engine(base, images=True, dtype="float32", max_image_pixels=4096, cache_dir=tmp_path)

    def sample_for(colour):
        parts = [
            {"type": "image", "image": Image.new("RGB", (40, 40), colour)},
            {"type": "text", "text": "What?"},
        ]
        return engine.sample([[{"role": "user", "content": parts}]], max_new_tokens=3, temperature=0)[0][0]

    sample = sample_for("red")
    assert sample.log_probs != sample_for("blue").log_probs
    weights = [0] * len(sample.prompt_ids) + [1] * len(sample.token_ids)
    [found] = engine.forward_backward(
        [{"input_ids": sample.prompt_ids + sample.token_ids, "weights": weights}]
    ).log_probs
    assert found[len(sample.prompt_ids) :].tolist() == pytest.approx(sample.log_probs, abs=1e-4)
    with pytest.raises(InputError, match="no image behind it"):
        engine.sample([engine.tokenizer.encode("<|image_pad|>What?")])


def steps(engine, count):
    figures = []
    for _ in range(count):
        figures += [
            engine.forward_backward(make_examples(3), own_loss).loss,
            engine.optim_step(1e-2).grad_norm,
        ]
    return figures


def test_a_state_takes_a_live_engine_back_even_to_before_its_first_step(llama, tmp_path):
    engine = qlora_dist.Engine(llama, dtype="float32", lora_dropout=0.2)
    engine.save_state(tmp_path / "0")
    first = steps(engine, 2)
    engine.save_state(tmp_path / "2")
    second = steps(engine, 2)
    engine.sample([SHARED], max_new_tokens=3)
    engine.save_state(tmp_path / "4")
    drawn = engine.sample([SHARED], max_new_tokens=3)
    engine.forward_backward(make_examples(1))
    engine.load_state(tmp_path / "4")
    assert engine.sample([SHARED], max_new_tokens=3) == drawn
    engine.load_state(tmp_path / "0")
    assert (engine.step, steps(engine, 4)) == (0, first + second)
    engine.load_state(tmp_path / "2")
    assert (engine.step, steps(engine, 2)) == (2, second)

    with pytest.raises(InputError, match="no run's checkpoint"):
        qlora_dist.finetune(llama, tiny.sums(3), output_dir=tmp_path / "run", resume=tmp_path / "2")
    with pytest.raises(InputError, match="has lora_alpha=32"):
        qlora_dist.Engine(llama, dtype="float32", lora_alpha=8).load_state(tmp_path / "2")
    with pytest.raises(InputError, match="other base weights"):
        qlora_dist.Engine(tiny.save_tiny_model(tmp_path / "other", seed=1), dtype="float32").load_state(
            tmp_path / "2"
        )


def test_running_out_of_memory_is_retried_in_every_kind_of_pass_and_keeps_earlier_calls(
    llama, adapter, tmp_path, monkeypatch
):
    forward, backward, failed = LogProbModel.forward, EngineCore._backward, []

    def fail_once(kind):
        if kind not in failed:
            failed.append(kind)
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def forward_in_less(model, batch):
        if "armed" in failed:
            fail_once(type(batch).__name__)
        return forward(model, batch)

    def backward_in_less(core, *arguments):
        sums = backward(core, *arguments)
        if core.backward_calls == 1:
            fail_once("backward")  # With its gradient added.
        return sums

    def decode_in_less(replica, batch):
        if "armed" in failed and len(batch.last) > 1:
            fail_once("PagedBatch")
        return decode(replica, batch)

    decode = DecodingReplica.__call__
    monkeypatch.setattr(DecodingReplica, "__call__", decode_in_less)
    monkeypatch.setattr(LogProbModel, "forward", forward_in_less)
    monkeypatch.setattr(EngineCore, "_backward", backward_in_less)
    returned = one_sgd_step({"base_model": llama, "init_adapter": adapter[0]}, tmp_path / "last")
    check_sgd_step(adapter[1], [returned], tmp_path / "last")
    assert failed == ["backward"]

    engine = qlora_dist.Engine(llama, init_adapter=adapter[0], dtype="float32")
    expected = engine.log_probs(make_examples()), engine.sample([SHARED], 4, 5, seed=0)[0]
    failed[:] = ["armed"]
    torch.testing.assert_close(engine.log_probs(make_examples()), expected[0], atol=1e-5, rtol=0)
    assert [it.token_ids for it in engine.sample([SHARED], 4, 5, seed=0)[0]] == [
        it.token_ids for it in expected[1]
    ]
    assert failed == ["armed", "MicroBatch", "PagedBatch"]


def raising(log_probs, example):
    return log_probs.sum() * example["reward"]


@pytest.mark.parametrize(
    ("loss_fn", "words"),
    [
        (lambda log_probs, _: log_probs.sum() * math.nan, r"The loss of examples\[0\] is nan"),
        (lambda log_probs, _: (log_probs * 0).sqrt().sum(), "The gradient of the loss .* isn't finite"),
        (lambda log_probs, _: log_probs, "a tensor of shape"),
        (lambda log_probs, _: log_probs.sum().item(), "gave a float"),
        (lambda log_probs, _: log_probs.detach().sum(), "has no gradient"),
        (raising, "KeyError: 'reward'"),
        (lambda log_probs, _: log_probs.sum() + torch.ones((), requires_grad=True), "a tensor of yours"),
    ],
)
def test_a_bad_loss_is_named_and_its_update_is_dropped_whole(frozen, loss_fn, words):
    frozen.forward_backward(make_examples(2))
    with pytest.raises(InputError, match=words):
        frozen.forward_backward(make_examples(2), loss_fn)
    with pytest.raises(InputError, match="no gradient to step by"):
        frozen.optim_step()
    assert not any(tensor.grad is not None for tensor in frozen._core.trainable.values())


def test_an_interrupt_leaves_the_engine_able_to_save(frozen, adapter, tmp_path):
    def interrupted(log_probs, example):
        raise KeyboardInterrupt

    frozen.forward_backward(make_examples(2))
    with pytest.raises(KeyboardInterrupt):
        frozen.forward_backward(make_examples(2), interrupted)
    frozen.save_state(tmp_path / "state")
    name = "adapter_model.safetensors"
    torch.testing.assert_close(
        load_file(tmp_path / "state" / name), load_file(adapter[0] / name), atol=0, rtol=0
    )


@pytest.mark.parametrize(
    ("examples", "words"),
    [
        ({"input_ids": [1, 2], "weights": [0, 1]}, "Give a list, even of one"),
        ([[1, 2, 3]], "no example"),
        ([{"input_ids": [1, 2], "labels": [1, 2]}], "has no weights"),
        ([{"input_ids": [1, 2], "weights": [1]}], "2 input_ids and 1 weights"),
        ([{"input_ids": [[1, 2]], "weights": [[0, 1]]}], "no batch dimension"),
        ([{"input_ids": [1.0, 2.0], "weights": [0, 1]}], "are integers"),
        ([{"input_ids": [1, -100], "weights": [0, 1]}], "holds -100"),
        ([{"input_ids": [1, 10**6], "weights": [0, 1]}], "holds 1000000"),
        ([{"input_ids": [], "weights": []}], "is empty"),
        ([{"input_ids": [1, 2], "weights": [0, math.inf]}], "weight that isn't finite"),
        ([{"input_ids": [0, 2], "weights": [0, 1], "attention_mask": [0, 1]}], "is padded"),
        ([{"input_ids": [1] * 129, "weights": [1] * 129}], "larger max_length"),
    ],
)
def test_bad_examples_are_refused_by_name(frozen, examples, words):
    with pytest.raises(InputError, match=words):
        frozen.forward_backward(examples)


def test_other_misuse_is_refused(frozen, llama, adapter, tmp_path):
    for call, words in [
        (lambda: frozen.sample(["Hello"]), "Give messages"),
        (lambda: frozen.sample(SHARED), "prompts is a list of prompts"),
        (lambda: frozen.sample([SHARED], num_samples=0), "num_samples is 0"),
        (lambda: frozen.sample([SHARED], temperature=math.nan), "temperature is nan"),
        (lambda: frozen.encode(frozen.encode(tiny.sums(1))), "examples already"),
        (lambda: frozen.encode("train.jsonl"), "rows is a str"),
        (lambda: frozen.encode([{"prompt": "Hi", "completion": ""}]), "rows.0."),
        (
            lambda: frozen.forward_backward(make_examples(1), lambda _, it: frozen.log_probs([it])),
            "inside loss_fn",
        ),
        (lambda: frozen.optim_step(-1.0), "learning_rate is -1"),
        (lambda: frozen.save(llama), "that no Engine saved"),
        (lambda: frozen.save(adapter[0]), "that no Engine saved"),
        (lambda: frozen.save("s3://bucket/run"), "not the path of a folder"),
        (lambda: frozen.load_state(tmp_path / "absent"), "not a whole saved state"),
        (lambda: qlora_dist.Engine(llama, warmup_steps=3), "doesn't take warmup_steps"),
        (lambda: qlora_dist.Engine(llama, lora_rank_typo=3), "lora_rank_typo"),
        (lambda: qlora_dist.Engine(llama, images=True), "no family whose images"),
    ]:
        with pytest.raises(InputError, match=words):
            call()


def test_the_callers_random_numbers_and_grad_mode_are_left_alone(llama, tmp_path):
    torch.manual_seed(7)
    expected = torch.rand(3)
    torch.manual_seed(7)
    engine = qlora_dist.Engine(llama, dtype="float32", lora_dropout=0.1)
    with torch.inference_mode():
        engine.forward_backward(make_examples(2), own_loss)
    with pytest.raises(InputError, match="Call optim_step first"):
        engine.save_state(tmp_path)
    assert engine.optim_step().grad_norm > 0
    assert torch.rand(3).equal(expected)
    engine.close()
    with pytest.raises(InputError, match="closed"):
        engine.log_probs([])


@pytest.mark.exhaustive
def test_a_checkpoint_of_a_run_goes_on_in_a_loop(base, tmp_path):
    flags = {
        **base,
        "max_steps": 3,
        "global_batch_size": 23,
        "lr_scheduler_type": "constant",
        "save_steps": 2,
    }
    qlora_dist.finetune(output_dir=tmp_path, **flags | {"warmup_steps": 0})
    *_, last = (
        it for it in map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()) if "loss" in it
    )
    engine = qlora_dist.Engine(base["base_model"], dtype="float32", lora_r=4)
    engine.load_state(tmp_path / "checkpoint-2")
    examples = engine.encode(tiny.sums(23))
    tokens = sum(sum(example["weights"]) for example in examples)
    assert (engine.step, engine.forward_backward(examples).loss / tokens) == (
        2,
        pytest.approx(last["loss"], abs=1e-5),
    )
