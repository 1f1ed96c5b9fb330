"""What the fork server imports, so that no rank has to."""

import gc
import os

import torch

from qlora_dist.runtime.logs import quiet_imports

with quiet_imports():
    import bitsandbytes  # noqa: F401
    import transformers.models.llama.modeling_llama  # noqa: F401

    import qlora_dist.parallel.fsdp
    import qlora_dist.training.job  # noqa: F401

    # On a GPU machine, importing DeepSpeed starts CUDA, which a forked process can't use.
    if not torch.backends.cuda.is_built() or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        import deepspeed  # noqa: F401

# Otherwise each rank's first collection would copy every page of the server's heap.
gc.freeze()
