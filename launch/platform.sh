#!/usr/bin/env bash
# One node's part of a job whose machines may vanish. kubernetes.yaml, kubeflow.yaml and skypilot.yaml start it:
#
#     launch/platform.sh PLATFORM NAME [COMMAND] [FLAG...]
#
# NAME and COMMAND are those of torchrun.sh. Optional: MASTER_PORT, NPROC_PER_NODE, MAX_RESTARTS (3), PYTHON.
# A platform sees only exit codes, so a stop by SIGTERM, which it should undo, is 143, and any other stop is 75.
set -uo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
# From the start: a container's first process never gets a signal that it doesn't trap.
forward_signals

platform=${1:-} name=${2:-} command=sft
shift 2
if is_command "${1:-}"; then command=$1 && shift; fi

require_variables() {
    local variable
    for variable; do
        [[ -n ${!variable:-} ]] || refuse "$variable is not set." "Submit launch/$platform.yaml, which sets it."
    done
}

port=${MASTER_PORT:-29500}
case $platform in
kubernetes)
    require_variables NNODES JOB_COMPLETION_INDEX MASTER_ADDR QLORA_DIST_LAUNCH_ID
    nodes=$NNODES node_rank=$JOB_COMPLETION_INDEX host=$MASTER_ADDR
    ;;
kubeflow)
    require_variables PET_NNODES PET_NODE_RANK PET_MASTER_ADDR PET_MASTER_PORT QLORA_DIST_LAUNCH_ID
    nodes=$PET_NNODES node_rank=$PET_NODE_RANK host=$PET_MASTER_ADDR port=$PET_MASTER_PORT
    if [[ ${PET_NPROC_PER_NODE:-auto} != auto ]]; then NPROC_PER_NODE=${NPROC_PER_NODE:-$PET_NPROC_PER_NODE}; fi
    ;;
skypilot)
    require_variables SKYPILOT_NUM_NODES SKYPILOT_NODE_RANK SKYPILOT_NODE_IPS SKYPILOT_TASK_ID
    nodes=$SKYPILOT_NUM_NODES node_rank=$SKYPILOT_NODE_RANK host=${SKYPILOT_NODE_IPS%%$'\n'*}
    export QLORA_DIST_LAUNCH_ID=$SKYPILOT_TASK_ID
    ;;
*) refuse "'$platform' is no platform." "Put kubernetes, kubeflow or skypilot first." ;;
esac
require_number "The number of nodes" "$nodes" 1
require_number "This node's rank" "$node_rank" 0
((node_rank < nodes)) || refuse "This is node $node_rank, and NNODES is $nodes." "Set NNODES to the Job's completions."
choose_program "$name" "$command"
check_environment

# Bad flags end the job now, and not once every node has found a machine.
output_dir=
if [[ $name != doctor ]]; then
    settings=$("$python" -m "${program[@]}" "$@" --print_config=true) || exit
    read_folder='import os, sys, yaml; print(os.path.expanduser(yaml.safe_load(sys.stdin)["output_dir"]))'
    output_dir=$("$python" -c "$read_folder" <<<"$settings") || exit
fi
count_processes || exit 1
make_status_dir

# To the others, a machine that vanishes is a crash. So only crashes with no new checkpoint between them add up.
forget_crashes_after_progress() {
    local checkpoint
    for checkpoint in "$output_dir"/checkpoint-*; do
        if [[ $checkpoint =~ -([1-9][0-9]*)$ ]] && ((BASH_REMATCH[1] > ${saved_step:-0})); then
            saved_step=${BASH_REMATCH[1]} restarts=0
        fi
    done
}

# Exits, or returns if this node is to start its ranks again.
conclude() {
    if [[ $reason == SIGTERM || ($code == 1 && $received == SIGTERM) ]]; then code=143; fi
    if ((code == 1)) && [[ -z $received ]] && may_restart; then return; fi
    if ((code == 1 || code == 2)); then
        # The first pod to fail gets the others deleted, with their logs, and the first node's has the message.
        if ((node_rank > 0)) && [[ -z $received ]]; then sleep 10; fi
        exit "$code"
    fi
    # The ranks have agreed on any other end, and the first node reports it, once it has merged and uploaded.
    if [[ $platform == skypilot ]]; then
        # SkyPilot kills all nodes when one fails, and starts all of them again.
        if ((node_rank > 0)) && [[ ! -e $QLORA_DIST_STATUS_DIR/rank-none ]]; then exit 0; fi
    elif [[ -z $received ]] && ((node_rank > 0 || code == 143)); then
        # Kubernetes replaces only a pod that has failed, and the new one would wait in vain for those that had left.
        say "Node $node_rank stays, for as long as the Job does."
        return
    elif ((node_rank > 0 && code == 0)); then
        code=143
    fi
    exit "$code"
}

say "Node $node_rank of $nodes meets the others at $host:$port."
while true; do
    run_launcher torch.distributed.run --nnodes "$nodes" --node_rank "$node_rank" --nproc_per_node "$processes" \
        --master_addr "$host" --master_port "$port" -m -- "${program[@]}" "$@"
    judge "$child_code" "$(read_statuses)"
    forget_crashes_after_progress
    conclude
    rm -f "$QLORA_DIST_STATUS_DIR"/rank-*
    # Let the first node's old launcher go before calling on the new one.
    if ((node_rank > 0)); then sleep 5; fi
done
