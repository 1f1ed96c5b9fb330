#!/usr/bin/env bash
# Train on this node's devices with accelerate_configs/NAME.yaml:
#
#     launch/accelerate.sh fsdp --base_model MODEL --dataset DATA --output_dir OUT
#
# A command may follow NAME: sft, which is the default, dpo, kto, grpo, reward, distill or sweep.
# Optional: NPROC_PER_NODE (one for each device), MAX_RESTARTS (3), PYTHON (python3).
set -uo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

name=${1:-}
program=(qlora_dist.sft)
if is_command "${2:-}"; then program=("qlora_dist.$2") && shift; fi
if [[ $name == doctor ]]; then name=ddp program=(qlora_dist doctor); fi
config=$root/accelerate_configs/$name.yaml
[[ -f $config ]] || refuse_name "$name"
shift
check_environment
count_processes || exit 1

start() {
    run_launcher accelerate.commands.launch --config_file "$config" --num_processes "$processes" \
        --main_process_port "$(free_port)" -m "${program[@]}" "$@"
}
supervise "$@"
