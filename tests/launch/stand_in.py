"""A rank that trains nothing, and ends as it is told. An act is one of these, or a list with one a rank:

"CODE REASON"   record that status and exit with the code
"killed"        die without a word
"0 killed"      finish, then die, as in a merge that runs out of memory
"wait"          go on until a signal comes, then take a moment to save
"save ..."      first write a new checkpoint
"elastic ..."   record the status as the product does, which may end an elastic job
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

folder, status = Path(__file__).parent, Path(os.environ["QLORA_DIST_STATUS_DIR"])
rank = int(os.environ["RANK"])
signals = []
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda number, _: signals.append(signal.Signals(number).name))

start = len(list(folder.glob(f"start-{rank}-*.json")))
act = json.loads((folder / "acts.json").read_text())[start]
act = act[rank] if isinstance(act, list) else act
is_elastic, act = act.startswith("elastic "), act.removeprefix("elastic ")
if act.startswith("save "):
    act = act.removeprefix("save ")
    (folder / "out" / f"checkpoint-{start + 9}").mkdir(parents=True, exist_ok=True)
(folder / f"partial-{rank}").write_text(json.dumps({"argv": sys.argv[3:], "env": dict(os.environ)}))
(folder / f"partial-{rank}").rename(folder / f"start-{rank}-{start}.json")
# Real ranks meet before they end.
while len(list(folder.glob(f"start-*-{start}.json"))) < int(os.environ["WORLD_SIZE"]):
    time.sleep(0.02)

if act == "wait":
    while not signals:
        time.sleep(0.02)
    time.sleep(0.5)
    (folder / f"saved-{rank}").touch()
    act = f"75 {signals[0]}"
if is_elastic:
    from qlora_dist.runtime.launch import record_exit

    code, reason = act.split()
    record_exit(int(code), reason)
    sys.exit(int(code))
if act != "killed":
    (status / f"rank-{rank}").write_text(act.replace("killed", "-") + "\n")
if act.endswith("killed"):
    os.kill(os.getpid(), signal.SIGKILL)
sys.exit(int(act.split()[0]))
