"""Scripts on `qlora_dist.Engine`, run on real ranks, and what plain peft makes of the same loss."""

import functools
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import qlora_dist
from qlora_dist.runtime import launch
from tests.ranks import Job

SHARED = list(range(20, 60))


def _script(function, folder, arguments):
    torch.save(function(*arguments), Path(folder, f"rank-{launch.rank()}"))
    sys.exit(0)


def start_script(function, ranks, *arguments, gpus=None, **options):
    """Runs a module-level function in each rank. Returns the outcome, and what the ranks that ended returned."""
    with tempfile.TemporaryDirectory() as folder:
        script = functools.partial(_script, function, folder, arguments)
        outcome = (
            gpus.run("", ranks, fault=script) if gpus else Job([], ranks, before=script, **options).wait()
        )
        return outcome, [torch.load(path, weights_only=False) for path in sorted(Path(folder).iterdir())]


def run_script(function, ranks, *arguments, **options):
    outcome, returned = start_script(function, ranks, *arguments, **options)
    outcome.succeeded()
    assert len(returned) == ranks
    return outcome, returned


def make_examples(count=7, seed=0):
    """Of uneven lengths, most with a shared prefix, with gaps in their weights and an advantage of either sign."""
    generator = torch.Generator().manual_seed(seed)
    examples = []
    for number in range(count):
        own = torch.randint(3, 250, (5 + 7 * number,), generator=generator).tolist()
        ids = SHARED * bool(number % 3) + own
        weights = torch.rand(len(ids), generator=generator) * (
            torch.rand(len(ids), generator=generator) > 0.3
        )
        examples.append(
            {"input_ids": ids, "weights": weights.tolist(), "advantage": (-1) ** number * (1 + number)}
        )
    return examples


def own_loss(log_probs, example):
    """Not linear in the log-probabilities, and no sum over tokens."""
    weighted = (torch.tensor(example["weights"]) * log_probs).mean()
    return example["advantage"] * weighted + 0.1 * weighted**2 + log_probs[-3:].exp().sum()


def weighted_loss(log_probs, example):
    return -(torch.tensor(example["weights"]) * log_probs).sum()


def plain_log_probs(model, example):
    ids = torch.tensor(example["input_ids"])
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
    log_probs = torch.cat([torch.zeros(1), logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]])
    return log_probs * (torch.tensor(example["weights"]) != 0)


def one_sgd_step(flags, folder):
    """Three calls and one step of SGD at a rate of 1, after which the weights have moved by the gradient."""
    engine = qlora_dist.Engine(**flags, dtype="float32", optim="sgd", max_grad_norm=0, weight_decay=0)
    examples = make_examples()
    first = engine.forward_backward(examples[:4], own_loss)
    between = engine.log_probs(examples)
    base = engine.log_probs(examples, adapter=False) if flags.get("init_adapter") else None
    engine.sample([SHARED], max_new_tokens=2)
    second = engine.forward_backward(examples[4:6], own_loss)
    third = engine.forward_backward(examples[6:])
    grad_norm = engine.optim_step(learning_rate=1.0).grad_norm
    engine.save(folder)
    return {
        "loss": first.loss + second.loss + third.loss,
        "log_probs": first.log_probs + second.log_probs + third.log_probs,
        "between": between,
        "base": base,
        "grad_norm": grad_norm,
        "base_weight_bytes": engine._core.base_weight_bytes,
        "device": engine._core.ranks.device.type,
    }


def check_sgd_step(model, returned, folder):
    """`model` is plain peft's or transformers', with the weights that the engine began with."""
    examples = make_examples()
    model.zero_grad()
    log_probs = [plain_log_probs(model, example) for example in examples]
    functions = [own_loss] * 6 + [weighted_loss]
    loss = sum(it(own, example) for it, own, example in zip(functions, log_probs, examples, strict=True))
    loss.backward()
    trained = {name.replace(".default", ""): it for name, it in model.named_parameters() if it.requires_grad}
    grad_norm = torch.nn.utils.get_total_norm([it.grad for it in trained.values()]).item()

    saved = {name: it for path in folder.glob("*.safetensors") for name, it in load_file(path).items()}
    assert trained
    for name, tensor in trained.items():
        gradient = tensor.detach() - saved[name.replace("vector.weight", "vector")]
        assert tensor.grad.any()
        assert (gradient - tensor.grad).norm() <= 1e-4 * tensor.grad.norm(), name
    for own in returned:
        assert (own["loss"], own["grad_norm"]) == (returned[0]["loss"], returned[0]["grad_norm"])
        assert (own["loss"], own["grad_norm"]) == pytest.approx((loss.item(), grad_norm), rel=1e-5)
        for kind in ("log_probs", "between"):
            torch.testing.assert_close(own[kind], log_probs, atol=1e-4, rtol=0)
        if own["base"] is not None:
            with model.disable_adapter(), torch.no_grad():
                torch.testing.assert_close(
                    own["base"], [plain_log_probs(model, it) for it in examples], atol=1e-4, rtol=0
                )
            assert (own["base"][-1] - log_probs[-1]).abs().max() > 1e-2


def adam_steps(flags, steps, load=None, save=None):
    """A loop that goes on from `load`, up to step `steps`. Returns each step's loss and norm."""
    engine = qlora_dist.Engine(**flags, dtype="float32", weight_decay=0.1, neftune_noise_alpha=5)
    if load:
        engine.load_state(load)
    figures = []
    while engine.step < steps:
        examples = make_examples(seed=engine.step)
        loss = sum(engine.forward_backward(part, own_loss).loss for part in (examples[:3], examples[3:]))
        figures += [loss, engine.optim_step(learning_rate=1e-2 / (1 + engine.step)).grad_norm]
    if save:
        engine.save_state(save)
    return figures
