#!/usr/bin/env bash
# One node's part of a Slurm job. slurm.sh starts it: slurm_node.sh HOST PORT MODULE [FLAG...]
set -uo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

mkdir -p "$QLORA_DIST_STATUS_DIR" || exit 1
note_slurm_signals
trap 'received=SIGUSR1' USR1
count_processes  # If this fails, so does the launcher.
run_launcher torch.distributed.run --nnodes "$SLURM_JOB_NUM_NODES" --node_rank "$SLURM_NODEID" \
    --nproc_per_node "$processes" --master_addr "$1" --master_port "$2" -m -- "${@:3}"

# A failure here makes srun kill the other nodes, which could wait for this one for ever.
# The ranks have agreed on the other outcomes, so each node is left to end by itself.
judge "$child_code" "$(read_statuses)"
if ((code == 1 || code == 2)); then
    echo "$code -" >"$QLORA_DIST_STATUS_DIR/rank-node"
    exit "$code"
fi
