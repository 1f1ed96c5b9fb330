"""Decoding on a GPU: CUDA graphs, 16-bit replicas, and what the host does for each token."""

import dataclasses
import functools
import importlib.util
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import qlora_dist
from qlora_dist.engine.checks.decoding import find_paged_attention_fault
from qlora_dist.generation import cuda_graphs
from qlora_dist.generation.sampling import Request
from qlora_dist.kernels.kv_cache import SCRATCH_PAGE, PagedKVCache
from tests.engine.loops import plain_log_probs, run_script
from tests.export.adapters import peft_adapter
from tests.gpu import emulator
from tests.gpu.devices import ARE_REAL, GPUs
from tests.tiny import save_tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

FORCED = list(range(40, 70))
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def mixed_requests():
    """Greedy and sampled, short and long. 65 queries meet pytorch#191937, and 250 tokens outgrow a bucket."""
    generator = torch.Generator().manual_seed(0)
    sizes = [(65, 12), (250, 20), (7, 3), (30, 11), (129, 5), (3, 14), (16, 2), (300, 10), (40, 4)]
    return [
        Request(torch.randint(3, 250, (length,), generator=generator).tolist(), new, n % 2, 0.9, seed=n)
        for n, (length, new) in enumerate(sizes)
    ]


class Counts(TorchDispatchMode):
    """What the host does: launches, replays, captures, the kernels in those, collectives and syncs."""

    def __init__(self):
        super().__init__()
        self.of = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        results = operation(*args, **(kwargs or {}))
        is_on_gpu = any(isinstance(it, torch.Tensor) and it.is_cuda for it in tree_leaves([args, results]))
        if "c10d" in operation.namespace:
            self.of["collectives"] += 1
        elif (
            is_on_gpu and not operation.is_view and not operation.__name__.startswith(("_unsafe_v", "empty"))
        ):
            self.of["captured" if torch.cuda.is_current_stream_capturing() else "launches"] += 1
        return results

    def during(self, work):
        def counted(owner, name):
            def call(*args, method=getattr(owner, name), **options):  # noqa: B008
                self.of[name] += 1
                return method(*args, **options)

            return mock.patch.object(owner, name, call)

        graph = torch.cuda.CUDAGraph
        with (
            counted(graph, "replay"),
            counted(graph, "capture_begin"),
            counted(PagedKVCache, "grow"),
            warnings.catch_warnings(record=True, action="always") as caught,
            self,
        ):
            work()
        self.of["syncs"] = sum("called a synchronizing" in str(it.message) for it in caught)
        return self.of


def open_core(flags, **plan):
    core = qlora_dist.Engine(**{"dtype": "float32", **flags})._core
    core.plan.decoding = dataclasses.replace(core.plan.decoding, stops=(), **plan)
    return core


def complete(flags, plan=None, prepare=None):
    """Three rows at once, in a cache that starts small."""
    core = open_core(flags, **plan or {})
    core.plan.decoding = core.plan.decoding.with_at_most(3)
    if prepare:
        prepare()
    requests = mixed_requests()
    with mock.patch("qlora_dist.generation.paged._FIRST_PAGES", 24):
        counts = Counts().during(lambda: core.sample(requests))
    torch.rand(2, device=core.ranks.device.torch).tolist()
    return {"requests": requests, "counts": counts, "plan": core.plan.decoding}


@pytest.fixture(scope="module")
def flags(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    peft_adapter(folder, llama, quantization="nf4")
    return {"base_model": llama, "init_adapter": folder}


@pytest.fixture(scope="module")
def on_cpu(flags):
    return run_script(complete, 1, flags, env=NO_GPU)[1][0]


def assert_same(found, expected):
    for own, theirs in zip(found["requests"], expected["requests"], strict=True):
        assert own.token_ids == theirs.token_ids
        assert own.log_probs == pytest.approx(theirs.log_probs, abs=1e-4)


def spoil_scratch_page():
    """As a filler row does whose activations overflow."""
    replay = cuda_graphs.DecodeGraphs.replay

    def spoiling(graphs, *args):
        for tensor in tree_leaves(graphs._cache.layers):
            tensor[:, SCRATCH_PAGE].fill_(torch.nan)
        return replay(graphs, *args)

    cuda_graphs.DecodeGraphs.replay = spoiling


@pytest.mark.parametrize("form", [pytest.param("dense", marks=pytest.mark.exhaustive), "stored"])
def test_replayed_completions_are_the_cpus(gpus, flags, on_cpu, form):
    outcome, [found] = run_script(complete, 1, flags, {"replica": form}, spoil_scratch_page, gpus=gpus)
    assert "CUDA graph" not in outcome.console
    assert_same(found, on_cpu)
    counts = found["counts"]
    assert counts["grow"] and 3 <= counts["capture_begin"] < counts["replay"] / 2, counts
    assert not on_cpu["plan"].cuda_graphs


def count_collectives(flags):
    core = open_core(flags)
    counts = []
    with mock.patch("qlora_dist.generation.decode._SECONDS_BETWEEN_MEETINGS", 1e6):
        for new_tokens in (2, 18):
            requests = [Request([5, 6, n], new_tokens) for n in range(3)]
            counts.append(Counts().during(functools.partial(core.sample, requests)))
    return {"counts": counts, "requests": core.sample(mixed_requests())}


def test_sharded_ranks_decode_with_no_collective_for_each_token(gpus, flags, on_cpu):
    _, returned = run_script(count_collectives, 2, flags | {"strategy": "fsdp"}, gpus=gpus)
    for found in returned:
        assert_same(found, on_cpu)
        short, long = found["counts"]
        assert (short["replay"], long["replay"]) == (1, 17)
        assert 0 < short["collectives"] == long["collectives"]


def count_a_step(flags):
    """The second decode step of each way, in a thread as the server has one."""
    core = open_core(flags)

    def count(has_graphs, temperature):
        with core.open_scheduler(
            dataclasses.replace(core.plan.decoding, cuda_graphs=has_graphs)
        ) as scheduler:
            for seed in range(3):
                scheduler.add(Request([5, 6, seed], 17, temperature, seed=seed))
            scheduler.step()
            first, second = (Counts().during(scheduler.step) for _ in range(2))
            assert not scheduler.has_work
        return second + Counter(captured=first["captured"])

    with ThreadPoolExecutor(1) as thread:
        return list(thread.map(count, (False, True, True), (0, 0, 1)))


def test_the_host_waits_once_for_eight_tokens_and_launches_little(gpus, flags):
    _, [(eager, greedy, sampled)] = run_script(count_a_step, 1, flags | {"dtype": "bfloat16"}, gpus=gpus)
    assert [it["syncs"] for it in (eager, greedy, sampled)] == [1, 1, 1]
    assert [it["replay"] for it in (eager, greedy, sampled)] == [0, 8, 8]
    assert greedy["launches"] <= 8 * 9 and sampled["launches"] <= 8 * 32
    assert eager["launches"] >= 8 * 0.8 * greedy["captured"] > 8 * 50


def effects_of_the_adapter(flags, gpu):
    """On the decoded log-probabilities of fixed tokens."""
    if not ARE_REAL:
        emulator.plug_in(gpu)
    engine = qlora_dist.Engine(**flags)
    ids = FORCED

    def decode():
        def force(logits, so_far):
            return torch.where(
                torch.arange(len(logits), device="cuda") == ids[20 + len(so_far)], 0, -torch.inf
            )

        return torch.tensor(engine._core.sample([Request(ids[:20], 10, logits_processor=force)])[0].log_probs)

    with_adapter = decode()
    with engine._core.adapter_disabled():
        return with_adapter - decode(), engine._core.plan.decoding


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("gpu", "dtype"), [(emulator.H100, "bfloat16"), (emulator.T4, "float16")], ids=["H100", "T4"]
)
def test_16_bits_keep_an_adapter_that_is_smaller_than_the_weights_rounding(gpus, tmp_path, gpu, dtype):
    if ARE_REAL and dtype == "bfloat16" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")
    base = save_tiny_model(tmp_path / "base", hidden_size=256, num_hidden_layers=1)
    # The MLP's activations are all alike, and its last weights cancel each other, which leaves the adapter's part.
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).requires_grad_(False)
    block = model.model.layers[0]
    model.model.embed_tokens.weight += 1
    block.self_attn.o_proj.weight.zero_()
    block.mlp.gate_proj.weight[:] = block.mlp.up_proj.weight[:] = 1 / 64
    block.mlp.down_proj.weight.fill_(1.25 / 16)[:, ::2] *= -1
    model.save_pretrained(base)
    adapted = peft_adapter(tmp_path / "adapter", base, r=1, lora_alpha=1, target_modules=["down_proj"])
    layer = adapted.base_model.model.model.layers[0].mlp.down_proj
    weight = layer.base_layer.weight.to(getattr(torch, dtype))
    layer.lora_A.default.weight.data.fill_(1 / 16)
    layer.lora_B.default.weight.data.sign_().mul_(0.4 * torch.finfo(weight.dtype).eps)
    assert torch.equal((weight + layer.get_delta_weight("default")).to(weight.dtype), weight)
    adapted.save_pretrained(tmp_path / "adapter")
    example = {"input_ids": FORCED, "weights": [1] * len(FORCED)}
    with torch.no_grad():
        expected = (plain_log_probs(adapted, example) - plain_log_probs(model, example))[20:]

    flags = {"base_model": base, "init_adapter": tmp_path / "adapter", "dtype": dtype, "quantization": "none"}
    _, [(decoded, plan)] = run_script(effects_of_the_adapter, 1, flags, gpu, gpus=gpus)
    assert plan.cuda_graphs and plan.replica == "dense"
    assert (decoded - expected).norm() < 0.1 * expected.norm()


def freeze_positions():
    """A model that takes a value from Python, which a graph then keeps for ever."""
    run = cuda_graphs.DecodeGraphs._run

    def stale(graphs, inputs, shape):
        if not torch.cuda.is_current_stream_capturing():
            graphs.at_warm_up = inputs[:, 1].clone()
            return run(graphs, inputs, shape)
        kept.append(graphs.at_warm_up)
        return run(graphs, torch.cat([inputs[:, :1], kept[-1][:, None], inputs[:, 2:]], dim=1), shape)

    kept = []
    cuda_graphs.DecodeGraphs._run = stale


def complete_sabotaged(flags):
    freeze_positions()
    return complete(flags)


def test_a_graph_with_stale_positions_is_caught_at_start_up(gpus, flags, on_cpu):
    outcome, [found] = run_script(complete_sabotaged, 1, flags, gpus=gpus)
    assert "logits differ from eager ones" in outcome.console and "without CUDA graphs" in outcome.console
    assert (found["plan"].replica, found["plan"].cuda_graphs, found["counts"]["replay"]) == (
        "dense",
        False,
        0,
    )
    assert_same(found, on_cpu)


def break_later_captures():
    """torch's debug mode doesn't report a wait for an event, so the warm-up lets this pass."""
    spoil_scratch_page()
    run = cuda_graphs.DecodeGraphs._run

    def waiting(graphs, inputs, shape):
        if graphs._logits.numel() and len(seen) > 2:
            event = torch.cuda.Event()
            event.record()
            event.synchronize()
        seen.append(shape)
        return run(graphs, inputs, shape)

    seen = []
    cuda_graphs.DecodeGraphs._run = waiting


@pytest.mark.exhaustive
def test_a_capture_that_breaks_in_a_round_leaves_eager_decoding(gpus, flags, on_cpu):
    outcome, [found] = run_script(complete, 1, flags, None, break_later_captures, gpus=gpus)
    assert outcome.console.count("goes on without CUDA graphs") == 1 and found["counts"]["replay"]
    assert_same(found, on_cpu)


@pytest.mark.exhaustive
def test_a_model_with_a_host_sync_is_never_captured(gpus, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    flags = {"base_model": save_tiny_model(tmp_path, rope_parameters=rope), "max_length": 400}
    outcome, [found] = run_script(complete, 1, flags, gpus=gpus)
    assert outcome.console.count("can't hold the host sync at") == 1 and "rope" in outcome.console
    assert (found["plan"].replica, found["counts"]["capture_begin"]) == ("dense", 0)
    assert_same(found, run_script(complete, 1, flags, env=NO_GPU)[1][0])


@pytest.fixture(scope="module")
def gpus_with_triton(tmp_path_factory):
    if importlib.util.find_spec("liger_kernel") is None:
        pytest.skip("Liger isn't installed")
    if ARE_REAL and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the Triton kernel needs Ampere")
    return GPUs(tmp_path_factory, interpreting=True)


def the_triton_kernel_equals_gathered_pages():
    from qlora_dist.kernels import paged_attention

    find = functools.partial(find_paged_attention_fault, device=torch.device("cuda", 0))
    # With 1 multiprocessor no row is split, and with 8 some splits are empty.
    for count, dtype, shape in (
        (1, torch.float16, (2, 2, 8)),
        (8, torch.float32, (6, 2, 24)),
        (4, torch.float16, (20, 1, 256)),
    ):
        with mock.patch.object(paged_attention, "_multiprocessors", return_value=count):
            assert (fault := find([shape], dtype)) is None, fault
    attend = paged_attention.attend_paged
    with mock.patch.object(paged_attention, "attend_paged", lambda *args: attend(*args[:-1], 149)):
        assert "is off by" in find([(2, 1, 16)], torch.float16)


@pytest.mark.exhaustive
def test_the_triton_kernel_equals_gathered_pages(gpus_with_triton):
    assert (failure := gpus_with_triton.call(the_triton_kernel_equals_gathered_pages)) is None, failure


def complete_without_liger(flags):
    """The interpreter takes milliseconds for each token of Liger's kernels."""
    with mock.patch("qlora_dist.engine.checks.kernels.usable_liger_kernels", return_value=frozenset()):
        return complete(flags)


@pytest.mark.exhaustive
def test_completions_by_the_triton_kernel_are_the_cpus(gpus_with_triton, flags, on_cpu):
    outcome, [found] = run_script(complete_without_liger, 1, flags, gpus=gpus_with_triton)
    assert found["plan"].cuda_graphs and found["plan"].triton_attention, outcome.console
    assert found["counts"]["replay"] and "CUDA graph" not in outcome.console
    assert_same(found, on_cpu)


def the_pool_stays_within_its_budget():
    cache = PagedKVCache(2)
    cache.write(0, torch.arange(1, device="cuda"), *torch.zeros(2, 1, 1, 2**15, device="cuda"))

    def forward(batch):
        return torch.ones(len(batch.last), 2**22, device="cuda")[:, :8].clone()

    def bytes_held(most_pages):
        graphs = cuda_graphs.DecodeGraphs(forward, cache, 4, most_pages)
        for rows in (1, 2, 4):
            ones = torch.ones(rows, dtype=torch.long, device="cuda")
            assert graphs.replay(ones, ones, ones[:, None], [1] * rows).sum() == 8 * rows
        torch.cuda.empty_cache()
        held = torch.cuda.memory_reserved()
        graphs.clear()
        torch.cuda.empty_cache()
        return held - torch.cuda.memory_reserved()

    # The steps take 16, 32 and 64 MiB, and a page 4.
    assert 64 <= bytes_held(16) / 2**20 < 80 and bytes_held(1000) / 2**20 >= 112


def test_the_graphs_pool_is_made_anew_when_it_outgrows_its_budget(gpus):
    assert (failure := gpus.call(the_pool_stays_within_its_budget)) is None, failure


def test_one_long_sequence_does_not_widen_a_graphs_other_rows():
    widths = [2000, *[40] * 100, *[3] * 60]
    padded = cuda_graphs._padded_widths(widths, 192)
    assert len(padded) == 192 and all(own >= width for own, width in zip(padded, widths, strict=False))
    assert sum(padded) < 2.5 * sum(widths)


def capture(work, **options):
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(**options)
        try:
            result = work()
        finally:
            graph.capture_end()
    return graph, result


def graphs_keep_their_rules():
    total, numbers = torch.zeros(2, device="cuda"), [1]
    graph, doubled = capture(lambda: total.add_(numbers.pop()) * 2)
    assert total.tolist() == [0, 0]
    address = doubled.data_ptr()
    graph.replay()
    graph.replay()
    assert (total.tolist(), doubled.tolist(), doubled.data_ptr()) == ([2, 2], [4, 4], address)

    pinned = torch.ones(2).pin_memory()
    copying, _ = capture(lambda: total.copy_(pinned, non_blocking=True))
    pinned.fill_(7)
    copying.replay()
    assert total.tolist() == [7, 7]

    def poll_in_a_thread():
        with ThreadPoolExecutor(1) as thread:
            thread.submit(event.query).exception()
        return total + 1

    event = torch.cuda.Event()
    event.record()
    capture(poll_in_a_thread, capture_error_mode="thread_local")
    for work in (lambda: total.sum().item(), lambda: torch.ones(2).cuda(), poll_in_a_thread):
        with pytest.raises(RuntimeError, match="captur"):
            capture(work)
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.cuda.CUDAGraph().capture_begin()
    if not ARE_REAL:  # A real one reads what lies there now.
        total.data = total.clone()
        with pytest.raises(RuntimeError, match="illegal memory access"):
            graph.replay()


def test_the_card_keeps_the_rules_of_cuda_graphs(gpus):
    assert (failure := gpus.call(graphs_keep_their_rules)) is None, failure
