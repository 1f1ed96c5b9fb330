"""A real rank that waits at a step until it is stopped, so that a test can change the nodes just there.

HOLD maps a number of ranks to that step. Each start that trains leaves its layout in the folder RECORDS.
"""

import json
import os
import runpy
import sys
import time
from pathlib import Path

from qlora_dist.runtime import launch
from qlora_dist.training.trainer import Trainer

records, train_step = Path(os.environ["RECORDS"]), Trainer.train_step
hold = json.loads(os.environ["HOLD"]).get(str(launch.world_size()))
name = f"{time.time():.3f}-{launch.rank()}"


def hold_or_train(trainer):
    progress = trainer.progress
    if not (records / f"{name}.json").exists():
        record = {
            "rank": launch.rank(),
            "host": trainer.session.ranks.host,
            "layout": [progress.step, progress.strategy, progress.world_size],
            "sequence_parallel": trainer.run.engine.step.setup.sequence_parallel,
            "base_bytes": trainer.engine.base_weight_bytes,
            "launch_id": launch.launch_id(),
            "deadline": trainer.session.listener._deadline,
        }
        (records / f"{name}.json").write_text(json.dumps(record))
    while hold is not None and progress.step >= hold:
        (records / f"held-{launch.world_size()}").touch()
        trainer.before_pass()
        time.sleep(0.1)
    return train_step(trainer)


Trainer.train_step = hold_or_train
del sys.argv[:3]  # This file, -u and -m.
runpy.run_module(sys.argv[0], run_name="__main__")
