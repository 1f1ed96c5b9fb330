"""TRL's own trainer, with all examples in one micro-batch and nothing recomputed, on a base that isn't read."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from trl import SFTConfig, SFTTrainer

from benchmarks.gpu_model.meter import EXAMPLES, LENGTH, SHAPE, Meter, Profile
from benchmarks.plan_trace import cuda_kernels
from benchmarks.plan_trace.trace import unread_weight
from benchmarks.random_model import write_random_model
from qlora_dist.models.quant_formats import quantized_linear
from qlora_dist.models.skeleton import find_linear_layers
from tests.gpu import emulator


def trace_trl(blocks: int | None, *, liger: bool) -> Profile:
    """The second update's passes, without the optimizer's step."""
    logging.disable(logging.WARNING)
    emulator.plug_in(emulator.H100)
    cuda_kernels.install(attention=_flash_attention)
    meter = Meter()

    class Counted(SFTTrainer):
        def training_step(self, *args: object, **kwargs: object) -> Tensor:
            with meter.counting():
                return super().training_step(*args, **kwargs)

    ids = np.random.default_rng(0).integers(300, 2000, (EXAMPLES, LENGTH))
    with tempfile.TemporaryDirectory() as name:
        folder = write_random_model(Path(name, "model"), SHAPE, blocks, hollow=True)
        settings = SFTConfig(
            name,
            bf16=True,
            max_steps=2,
            per_device_train_batch_size=EXAMPLES,
            gradient_checkpointing=False,
            use_liger_kernel=liger,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        with meter:
            Counted(
                _four_bit_model(folder),
                settings,
                train_dataset=Dataset.from_dict({"input_ids": ids}),
                processing_class=AutoTokenizer.from_pretrained(folder),
                peft_config=LoraConfig(
                    r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
                ),
            ).train()
    return meter.profile


def _four_bit_model(folder: Path) -> PreTrainedModel:
    gpu = torch.device("cuda", 0)
    with gpu:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    for name, layer in find_linear_layers(model).items():
        assert isinstance(layer, nn.Linear)
        packed = unread_weight(None, layer.weight.shape, "nf4", torch.bfloat16, gpu, None)
        model.set_submodule(name, quantized_linear(*packed, None))
    model.is_loaded_in_4bit = True
    return model


def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """What an H100 takes for rows with no padding. It needs no copies of grouped heads."""
    assert attn_mask is None and is_causal, "With a mask, TRL wouldn't be at its best."
    return torch.ops.aten._scaled_dot_product_flash_attention(
        query, key, value, dropout_p, True, scale=scale
    )[0]
