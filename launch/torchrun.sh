#!/usr/bin/env bash
# Train on one node, or on many. NAME is auto, ddp, fsdp, fsdp_offload, hsdp, or a file in deepspeed_configs/:
#
#     launch/torchrun.sh zero3 --base_model MODEL --dataset DATA --output_dir OUT
#
# A command may follow NAME: sft, which is the default, dpo, kto, grpo, reward, distill or sweep.
# For many nodes, run the same command on each, with NODES=first,second,... in front.
# Optional: NODE_RANK (this host's place in NODES), MASTER_PORT, NPROC_PER_NODE (one for each device),
# MAX_RESTARTS (3), PYTHON (python3).
set -uo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

name=${1:-} command=sft
shift
if is_command "${1:-}"; then command=$1 && shift; fi
choose_program "$name" "$command"
check_environment

IFS=', ' read -ra nodes <<<"${NODES:-127.0.0.1}"
node_rank=0 port=${MASTER_PORT:-}
if [[ ${NNODES:-${#nodes[@]}} != "${#nodes[@]}" ]]; then
    refuse "NNODES is $NNODES, but NODES lists ${#nodes[@]}." "List every host: NODES=first,second,..."
fi
if ((${#nodes[@]} > 1)); then
    node_rank=${NODE_RANK:-}
    for index in "${!nodes[@]}"; do
        if [[ -z $node_rank && ${nodes[index]%%.*} == "${HOSTNAME%%.*}" ]]; then node_rank=$index; fi
    done
    if [[ ! $node_rank =~ ^[0-9]+$ || $node_rank -ge ${#nodes[@]} ]]; then
        refuse "$HOSTNAME has no place in NODES=$NODES." "Set NODE_RANK to its place in the list, from 0."
    fi
    # The nodes can't talk yet, so the port comes from what they share and other jobs don't: the flags.
    # It lies below the ports that Linux hands out by itself.
    port=${port:-$((20000 + $(printf '%s\n' "$@" | cksum | cut -d ' ' -f 1) % 9000))}
    say "Node $node_rank of ${#nodes[@]} meets the others at ${nodes[0]}:$port."
fi
count_processes || exit 1

start() {
    # Let the first node's old launcher go before calling on the new one.
    if ((${restarts:-0} > 0 && node_rank > 0)); then sleep 5; fi
    run_launcher torch.distributed.run --nnodes "${#nodes[@]}" --node_rank "$node_rank" \
        --nproc_per_node "$processes" --master_addr "${nodes[0]}" --master_port "${port:-$(free_port)}" \
        -m -- "${program[@]}" "$@"
}
supervise "$@"
