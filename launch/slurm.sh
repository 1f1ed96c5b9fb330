#!/usr/bin/env bash
# The body of the sbatch templates: slurm.sh DEFAULT_NAME [NAME] [COMMAND] [FLAG...]
# Restarts after a crash, requeues for the time limit or preemption, and exits with the run's own code.
set -uo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

if [[ ${2:--} != -* ]] && ! is_command "$2"; then shift; fi
name=$1 command=sft
shift
if is_command "${1:-}"; then command=$1 && shift; fi
choose_program "$name" "$command"
check_environment

# submit.sh asks for this, before the job is queued.
if [[ -n ${QLORA_DIST_CHECK_ONLY:-} ]]; then
    [[ $name != doctor ]] || exit 0
    check=(inspect --limit 0 --objective "$command")
    if [[ $command == sweep ]]; then check=(sweep); fi
    CUDA_VISIBLE_DEVICES="" exec "$python" -m qlora_dist "${check[@]}" "${program[@]:1}" "$@" --check true >&2
fi

[[ -n ${SLURM_JOB_ID:-} ]] || refuse "This is not a Slurm job." "Submit a template: sbatch launch/fsdp.sbatch ..."
export QLORA_DIST_LAUNCH_ID=slurm-$SLURM_JOB_ID
# Each node has a folder of this name on its own disk.
make_status_dir
trap 'touch "$QLORA_DIST_STATUS_DIR/time_limit"' USR1
note_slurm_signals

on_each_node=(srun --nodes "$SLURM_JOB_NUM_NODES" --ntasks "$SLURM_JOB_NUM_NODES" --ntasks-per-node 1
    --export ALL --cpu-bind none ${SLURM_CPUS_PER_TASK:+--cpus-per-task "$SLURM_CPUS_PER_TASK"})

job_field() { grep -o -m 1 "\b$1=[^ ]*" <<<"$job" | cut -d = -f 2; }

# Changes whenever work is saved, also in a sweep's trials.
saved_work() {
    find "$output_dir/" -maxdepth 2 ! -path "$output_dir/earlier-run-*" \
        \( -name 'checkpoint-[0-9]*' -print -o -name reference.npz -printf '%p %s\n' \) 2>/dev/null | sort
}

collect_statuses() {
    read_statuses
    # A job that is being ended can start no step; this node's ranks then speak for all.
    if [[ -z $received ]]; then
        # shellcheck disable=SC2016  # Each node expands it.
        "${on_each_node[@]}" sh -c 'cat "$1"/rank-*; rm -f "$1"/rank-*; [ "$SLURMD_NODENAME" = "$2" ] || rmdir "$1"' \
            sh "$QLORA_DIST_STATUS_DIR" "$SLURMD_NODENAME" 2>/dev/null
    fi
}

# scancel sends the same signal. With a grace time the job still runs; with none it ends at that moment.
is_preempted() {
    [[ $(job_field PreemptTime) == [0-9]* ]] &&
        [[ $(job_field JobState) == RUNNING || $(job_field EndTime) == "$(job_field PreemptTime)" ]]
}

requeue() {
    say "Requeueing job $SLURM_JOB_ID: $1."
    scontrol requeue "$SLURM_JOB_ID" || say "Slurm refused. Submit the same command again to go on."
    exit 75
}

work_at_start=
if [[ $name != doctor ]]; then
    settings=$("$python" -m "${program[@]}" "$@" --print_config=true) || exit
    read_folder='import os, sys, yaml; print(os.path.expanduser(yaml.safe_load(sys.stdin)["output_dir"]))'
    output_dir=$("$python" -c "$read_folder" <<<"$settings") || exit 1
    # The first time round, a checkpoint may belong to a run that --resume never is about to move aside.
    if ((${SLURM_RESTART_COUNT:-0} > 0)); then work_at_start=$(saved_work); fi
fi
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
host=${MASTER_ADDR:-$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')}

while true; do
    "${on_each_node[@]}" --kill-on-bad-exit=1 \
        bash "$launch_dir/slurm_node.sh" "${host:-$first_node}" "$(free_port)" "${program[@]}" "$@" &
    child=$!
    wait_for_child
    judge "$child_code" "$(collect_statuses)"
    if [[ $name == doctor || $code == [02345] || $reason == stop_file || $reason == SIGINT ]]; then exit "$code"; fi

    job=$(SLURM_TIME_FORMAT=standard scontrol show job "$SLURM_JOB_ID")
    if [[ $(job_field Restarts) -gt ${SLURM_RESTART_COUNT:-0} ]]; then
        say "Slurm has requeued job $SLURM_JOB_ID."
        exit 75
    elif is_preempted; then
        requeue "it was preempted"
    elif [[ -n $received || $(job_field JobState) == COMPLETING ]]; then
        exit 75
    elif [[ $reason == time_limit ]]; then
        if [[ $(saved_work) != "$work_at_start" ]]; then requeue "its time is up"; fi
        say "Error: The time ran out with no new checkpoint in $output_dir, so a requeue would get no further."
        say "Fix: Raise sbatch's --time. launch/submit.sh tokenises ahead of the job."
        exit 75
    elif [[ $code -ne 1 ]] || ! may_restart; then
        exit "$code"
    fi
done
