"""Faults that only a GPU shows, put into a run on purpose: each must fail the checks of the other tests."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.gpu.checks import assert_few_syncs, assert_same_run, assert_whole_fast_step
from tests.gpu.devices import ARE_REAL
from tests.gpu.watch import wrap_attention_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

needs_varlen_kernel = pytest.mark.skipif(
    ARE_REAL and torch.cuda.get_device_capability() < (8, 0), reason="this GPU has no variable-length kernel"
)


def before_each_embedding(hook):
    register_module_forward_pre_hook(
        lambda module, inputs: hook(*inputs) if isinstance(module, nn.Embedding) else None
    )


def leave_ids_on_the_cpu():
    before_each_embedding(lambda ids: ids.cpu())


def read_a_number_back():
    before_each_embedding(lambda ids: ids.clamp(max=ids.max().item()))


def double_the_scores():
    """Only with boundaries: on a real GPU, dense attention calls the same kernel."""

    def doubled(kernel, query, key, value, starts, *args, **options):
        return kernel(query if starts is None else 2 * query, key, value, starts, *args, **options)

    wrap_attention_kernel(doubled)


def after_the_first_update(fault):
    def start(*_):
        handle.remove()
        fault()

    handle = register_optimizer_step_post_hook(start)


@pytest.fixture
def train_with(gpus, bundles):
    return lambda fault: gpus.train(**{**bundles["lora"], "dtype": "bfloat16"}, fault=fault)


def test_a_tensor_left_on_the_cpu(train_with):
    with pytest.raises(AssertionError, match="Expected all tensors to be on the same device"):
        train_with(leave_ids_on_the_cpu).succeeded()


def test_an_extra_item(train_with, on_cpu):
    outcome = train_with(read_a_number_back).succeeded()
    assert_same_run(outcome, on_cpu("lora", "bfloat16"))
    with pytest.raises(AssertionError, match=r"host syncs in update 2: .*test_faults_are_caught\.py"):
        assert_few_syncs(outcome)


@needs_varlen_kernel
def test_a_wrong_attention_kernel_is_switched_off_at_the_start(train_with, on_cpu):
    outcome = train_with(double_the_scores).succeeded()
    with pytest.raises(AssertionError, match="a kernel was switched off"):
        assert_whole_fast_step(outcome)
    assert "Switched off variable-length attention" in outcome.console
    assert not outcome.events.varlen_calls(2)
    assert_same_run(outcome, on_cpu("lora", "bfloat16"))


@pytest.mark.exhaustive
@needs_varlen_kernel
def test_an_attention_kernel_that_goes_wrong_later(train_with, on_cpu):
    outcome = train_with(functools.partial(after_the_first_update, double_the_scores)).succeeded()
    assert_whole_fast_step(outcome)
    with pytest.raises(AssertionError, match="other losses"):
        assert_same_run(outcome, on_cpu("lora", "bfloat16"))
