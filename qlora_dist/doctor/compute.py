"""This rank's device, and whether 4-bit weights really work on it."""

from pathlib import Path

import torch

from qlora_dist.doctor.findings import Finding
from qlora_dist.errors import ExplainedError
from qlora_dist.runtime.device import Device, claim_device
from qlora_dist.runtime.failures import summarise
from qlora_dist.runtime.logs import quiet_imports
from qlora_dist.runtime.memory import format_bytes

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd")
# NF4 moves a product of normal weights by about 9%. A broken kernel is off by 100% or more.
_MOST_ERROR = 0.15


def try_device(index: int, ranks_on_node: int) -> tuple[Device, list[Finding]]:
    """Claim a device as a run does. Where a run would end, go on with the CPU, and return that as an error."""
    try:
        return claim_device(index, ranks_on_node), []
    except ExplainedError as error:
        return Device(torch.device("cpu"), 0, ranks_on_node), [
            Finding("device", "error", error.cause, error.fix)
        ]


def check_device(device: Device) -> list[Finding]:
    count = f"{device.count} x " if device.count else ""
    summary = (
        f"{count}{device.name}, {format_bytes(device.memory)} a rank; --dtype auto is {device.fastest_dtype}."
    )
    findings = [Finding("device", "ok", summary)]
    if device.is_cpu and (drivers := [name for name in _DRIVER_FILES if Path(name).exists()]):
        message = f"This node has a GPU driver ({drivers[0]}), but torch {torch.__version__} sees no GPU."
        fix = "Ask the scheduler for GPUs, check CUDA_VISIBLE_DEVICES, and install a torch for this driver."
        findings.append(Finding("device", "warning", message, fix))
    if not device.is_cpu and device.sharers > 1:
        message = f"{device.sharers} ranks share one device."
        findings.append(Finding("device", "warning", message, "Start one rank for each device."))
    return findings


def check_four_bit(device: Device) -> Finding:
    fix = (
        "Install a bitsandbytes built for this torch and device (`python -m bitsandbytes` says more),"
        " or train with --quantization none."
    )
    try:
        errors = _four_bit_errors(device)
    except Exception as error:
        return Finding("4-bit", "error", f"A 4-bit layer doesn't run: {summarise(error)}", fix)
    for name, share in errors.items():
        if not share < _MOST_ERROR:
            return Finding("4-bit", "error", f"A 4-bit layer's {name} is off by {share:.0%}.", fix)
    passes = f"An NF4 layer's forward and backward pass in {device.fastest_dtype}"
    return Finding(
        "4-bit", "ok", f"{passes} are within {max(errors.values()):.0%} of the unquantised layer's."
    )


def _four_bit_errors(device: Device) -> dict[str, float]:
    """Against float32 products on the CPU, which use neither bitsandbytes nor the device."""
    with quiet_imports():
        import bitsandbytes  # noqa: F401

        from qlora_dist.model.quantization.quantize import Alone, quantize, quantized_linear

    dtype, random = getattr(torch, device.fastest_dtype), torch.Generator().manual_seed(0)
    weight, inputs, upstream = (
        torch.randn(shape, generator=random) for shape in ((512, 256), (16, 256), (16, 512))
    )
    packed, state = quantize(
        lambda start, end: weight.view(-1)[start:end], weight.shape, "nf4", dtype, device.torch, Alone()
    )
    placed = inputs.to(device.torch, dtype, copy=True).requires_grad_()
    output = quantized_linear(packed, state, None)(placed)
    (gradient,) = torch.autograd.grad(output, placed, upstream.to(output))
    pairs = {"output": (output.detach(), inputs @ weight.T), "gradient": (gradient, upstream @ weight)}
    return {
        name: float((got.cpu().float() - wanted).norm() / wanted.norm())
        for name, (got, wanted) in pairs.items()
    }
