#!/usr/bin/env bash
# Check the flags and tokenise the data with no GPU held, and only then queue the job. Use it in place of sbatch:
#
#     launch/submit.sh --account ACCOUNT --partition PARTITION launch/fsdp.sbatch --base_model MODEL --dataset DATA
#
# The check runs on this node. Where that is frowned upon, CHECK_WITH names srun's options for a CPU job:
#
#     CHECK_WITH='--account ACCOUNT --partition cpu --cpus-per-task 16 --mem 32G' launch/submit.sh ...
#
# The nodes must share the token cache, which is under HF_HOME or --cache_dir.
set -uo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

options=()
while (($#)) && [[ $1 != *.sbatch ]]; do options+=("$1") && shift; done
[[ -f ${1:-} ]] || refuse "There is no template." "Name one after sbatch's options, such as launch/fsdp.sbatch."
template=$1
shift
name=$(sed -n 's|^exec bash .*/slurm\.sh" \([^ ]*\) .*|\1|p' "$template")
[[ -n $name ]] || refuse "$template is no training job." "Submit it with sbatch."

place=()
if [[ -n ${CHECK_WITH:-} ]]; then read -ra place <<<"srun --nodes 1 --ntasks 1 $CHECK_WITH"; fi
QLORA_DIST_CHECK_ONLY=1 "${place[@]}" bash "$launch_dir/slurm.sh" "$name" "$@" || {
    code=$?
    say "No job was submitted."
    exit "$code"
}
exec sbatch "${options[@]}" "$template" "$@"
