"""`python -m tests.gpu.emulator sft ...` is `qlora-dist sft ...` with an emulated H100 for each local rank.

So is `accelerate launch ... -m tests.gpu.emulator sft ...`.
"""

import os

from tests.gpu import emulator

emulator.install()

from qlora_dist.cli.main import main  # noqa: E402

emulator.plug_in(emulator.H100, count=int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
main()
