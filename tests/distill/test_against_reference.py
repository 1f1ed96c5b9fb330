"""Each divergence and its gradient, against plain transformers and peft with whole logits."""

import itertools

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from qlora_dist.kernels.divergence import Divergence, SoftTargets, TeacherLogits
from qlora_dist.kernels.head import LMHeadOptions, LMHeadWeights
from tests import reference as plain
from tests.distill.conftest import completions, distill
from tests.sweeps import sweep


def ending_with(logits, students, teachers):
    """Where a teacher would end its answer, by either token, it does so by the student's."""
    logits[:, [teachers, students]] = logits[:, [teachers, students]].sort().values
    return logits


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize(("own_size", "their_size"), [(50, 50), (56, 50), (50, 56)])
@pytest.mark.parametrize("is_trained", [False, True])
def test_the_fused_head_gives_the_divergence_and_gradients_of_whole_logits(
    beta, own_size, their_size, is_trained
):
    torch.manual_seed(0)
    hidden, theirs = torch.randn(11, 8, requires_grad=True), torch.randn(11, 12)
    weight, bias = (torch.randn(shape, requires_grad=is_trained) for shape in ((own_size, 8), (own_size,)))
    their_weight, token_weights = torch.randn(their_size, 12), torch.rand(11)
    teacher = TeacherLogits(
        theirs, (LMHeadWeights(their_weight), LMHeadOptions(torch.float32, 0, 0.5)), (3, 7)
    )
    targets = SoftTargets(teacher, Divergence(beta))

    logits = 6 * torch.tanh(1.5 * (hidden @ weight.T + bias) / 6)
    expected = plain.divergence(logits, ending_with(0.5 * theirs @ their_weight.T, 3, 7), beta)
    fused = targets.from_hidden(
        hidden, LMHeadWeights(weight, bias), LMHeadOptions(torch.float32, 4, 1.5, 6.0)
    )

    tensors = [hidden, *[weight, bias] * is_trained]
    wanted = torch.autograd.grad(expected @ token_weights, tensors, retain_graph=True)
    for found in (-fused, -targets.from_logits(logits)):
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
        torch.testing.assert_close(
            torch.autograd.grad(found @ token_weights, tensors), wanted, atol=1e-5, rtol=1e-4
        )


def plain_loss(flags, name, teachers):
    """For `train_plainly`: the mean divergence over the data's answers."""
    tokenizer = AutoTokenizer.from_pretrained(flags["base_model"])
    if name == "larger":
        teacher = plain.load_base(teachers[name])
    else:
        teacher = PeftModel.from_pretrained(plain.load_base(flags["base_model"]), teachers[name])

    @torch.no_grad()
    def teacher_logits(ids, prompt):
        answer = ids[prompt:]
        if name == "larger":
            question = (
                tokenizer.decode(ids[:prompt]).removeprefix("<|im_start|>user\n").partition("<|im_end|>")[0]
            )
            own = f"<|im_start|>The user says: {question}<|endoftext|><|im_start|>The assistant says: "
            ids = torch.cat([torch.tensor(tokenizer.encode(own)), answer])
        logits = teacher.eval()(input_ids=ids[None]).logits[0, -len(answer) - 1 : -1]
        return ending_with(logits, 2, 0) if name == "larger" else logits

    def mean_loss(model, examples, _dtype):
        scale = 1 / flags["temperature"]
        each = [
            plain.divergence(
                scale * model(input_ids=ids[None]).logits[0, prompt - 1 : -1],
                scale * teacher_logits(ids, prompt),
                flags["beta"],
            )
            for ids, prompt in examples
        ]
        return torch.cat(each).mean()

    return mean_loss


VARIANTS = {
    "lora": {},
    "unfused": {"fast_path": False},
    "full": {"lora_r": 0},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "beta", "variant"),
    sweep(
        list(itertools.product(["larger", "adapter"], [0, 0.3, 1], VARIANTS)),
        usual=[("larger", 0, "lora"), ("adapter", 1, "lora")],
    ),
)
def test_a_run_on_the_datas_answers_is_that_of_plain_peft(flags, teachers, tmp_path, name, beta, variant):
    flags = flags | {"lmbda": 0, "beta": beta, "temperature": 1.5} | VARIANTS[variant]
    outcome = distill(tmp_path, **flags, teacher_model=teachers[name]).succeeded()
    expected = plain.train_plainly(flags, mean_loss=plain_loss(flags, name, teachers))
    assert outcome.column("loss") == pytest.approx(expected.losses, rel=1e-4)
    assert outcome.column("grad_norm") == pytest.approx(expected.grad_norms, rel=1e-4)
    assert outcome.result["eval_loss"] == pytest.approx(expected.eval_loss, rel=1e-4)
    assert ("shares the base" in outcome.console) == (name == "adapter" and variant != "full")
    assert completions(tmp_path) == []
