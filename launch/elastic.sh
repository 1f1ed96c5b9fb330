#!/usr/bin/env bash
# Train on nodes that may leave and join. First, on a machine that stays and needs no GPU:
#
#     launch/elastic.sh rendezvous [PORT]
#
# Keep its port to a private network: whoever reaches it can run code on the nodes.
# Then the same command on each node, at any time. The name and the command are those of torchrun.sh:
#
#     RENDEZVOUS=HOST[:PORT] NNODES=MIN:MAX JOB_ID=first launch/elastic.sh fsdp --base_model MODEL --dataset DATA
#
# Optional: NPROC_PER_NODE (one for each device), MAX_RESTARTS (3, after crashes on the same nodes),
# RDZV_CONF (torchrun's --rdzv_conf), PYTHON (python3).
set -uo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

name=${1:-} command=sft
shift
check_environment
if [[ $name == rendezvous ]]; then
    require_number PORT "${1:-29400}" 0
    exec "$python" "$launch_dir/elastic_agent.py" serve "${1:-29400}"
fi
if is_command "${1:-}"; then command=$1 && shift; fi
choose_program "$name" "$command"

[[ -n ${RENDEZVOUS:-} ]] ||
    refuse "RENDEZVOUS is not set." "Run \`$0 rendezvous\` on a machine that stays, and set RENDEZVOUS to its address."
[[ ${NNODES:-} =~ ^([1-9][0-9]*):([1-9][0-9]*)$ && ${BASH_REMATCH[1]} -le ${BASH_REMATCH[2]} ]] ||
    refuse "NNODES is '${NNODES:-}'." "Set it to the fewest and the most nodes to train on, such as 1:4."
[[ ${JOB_ID:-} =~ ^[[:alnum:]][[:alnum:]._-]*$ ]] ||
    refuse "JOB_ID is '${JOB_ID:-}'." "Name the job in letters, digits, '.', '_' and '-', the same on all its nodes."
# Bad input on any node ends the job, so a node with a mistyped flag mustn't get to join it.
if [[ $name != doctor ]]; then
    "$python" -m "${program[@]}" "$@" --print_config=true >/dev/null || exit
fi
count_processes || exit 1

make_status_dir
forward_signals
# The agent would count each lost node as a restart, so elastic_agent.py counts the crashes in its place.
MAX_RESTARTS=$max_restarts run_launcher elastic_agent --nnodes "$NNODES" --nproc_per_node "$processes" \
    --rdzv_backend lasting-c10d --rdzv_endpoint "$RENDEZVOUS" --rdzv_id "$JOB_ID" \
    --rdzv_conf "join_timeout=3600${RDZV_CONF:+,$RDZV_CONF}" --max_restarts 1000000 -m -- "${program[@]}" "$@"
judge "$child_code" "$(read_statuses)"
exit "$code"
