"""`python -m tests.gpu.emulator sft ...` is `qlora-dist sft ...` with an emulated H100 for each local rank.

So is `accelerate launch ... -m tests.gpu.emulator sft ...`.
"""

import os

from qlora_dist.runtime.logs import quiet_imports
from tests.gpu import emulator

with quiet_imports():
    emulator.install()

from qlora_dist.cli import main
from tests.gpu.emulator import wide_products

wide_products.install()
emulator.plug_in(emulator.H100, count=int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
main()
