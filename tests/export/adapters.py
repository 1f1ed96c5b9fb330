"""Adapters made by plain peft, and a merged folder's logits under plain transformers."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.reference import load_base

TOKENS = torch.tensor([[1, 5, 270, 44, 2, 130, 271, 9, 77, 201, 18, 3]])


def peft_adapter(folder, base, *, quantization="none", size=0.05, vocabulary=None, **lora):
    """Saves one whose every trainable tensor has moved. Returns the model that holds it."""
    model = load_base(base, quantization=quantization)
    torch.manual_seed(1)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM", **lora}
    model = get_peft_model(model, LoraConfig(**options)).eval()
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor.data += size * torch.randn(tensor.shape)
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS, use_cache=False).logits


def load_merged(folder):
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading.values()), loading
    return model
