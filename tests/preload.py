"""What the fork server imports, so that no rank has to."""

import contextlib
import gc
import os

import torch

from qlora_dist.runtime.logs import quiet_imports

with quiet_imports():
    import bitsandbytes  # noqa: F401
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    import qlora_dist.cli
    import qlora_dist.distributed.fsdp
    import qlora_dist.training.job  # noqa: F401

    # On a GPU machine, importing DeepSpeed starts CUDA, which a forked process can't use.
    if not torch.backends.cuda.is_built() or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        import deepspeed  # noqa: F401

    # The first adapter makes peft and transformers build their tables of every architecture.
    with torch.device("meta"):
        get_peft_model(LlamaForCausalLM(LlamaConfig(num_hidden_layers=1)), LoraConfig())

# A GPU machine may have only what its own tests need.
with contextlib.suppress(ImportError):
    import s3fs  # noqa: F401

# Otherwise each rank's first collection would copy every page of the server's heap.
gc.freeze()
