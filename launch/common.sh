# shellcheck shell=bash
# What the launch scripts share. Source it; don't run it.

launch_dir=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$(dirname "$launch_dir")
python=${PYTHON:-python3}
max_restarts=${MAX_RESTARTS:-3}
received=

say() { printf '%s\n' "${*//[[:cntrl:]]/?}" >&2; }

refuse() {
    say "Error: $1"
    say "Fix: $2"
    exit 2
}

require_number() {
    [[ $2 =~ ^(0|[1-9][0-9]*)$ && $2 -ge $3 ]] || refuse "$1 is '$2'." "Set it to a whole number of at least $3."
}

check_environment() {
    require_number MAX_RESTARTS "$max_restarts" 0
    require_number NPROC_PER_NODE "${NPROC_PER_NODE:-1}" 1
    "$python" -c 'import qlora_dist' 2>/dev/null ||
        refuse "$python on $HOSTNAME can't import qlora_dist." "Activate its environment, or set PYTHON to its python."
}

refuse_name() {
    local file names=
    for file in "$root"/accelerate_configs/*.yaml; do names+="$(basename "$file" .yaml), "; done
    refuse "'$1' names no config in $root." "Put one of these first: ${names}doctor."
}

is_command() { [[ $1 =~ ^(sft|dpo|kto|grpo|reward|distill|sweep)$ ]]; }

# Sets `program` to the module and flags that a config's name and a command stand for under torchrun.
choose_program() {
    if [[ $1 == doctor ]]; then
        program=(qlora_dist doctor)
    elif [[ $1 == auto ]]; then
        program=("qlora_dist.$2")
    elif [[ -f $root/deepspeed_configs/$1.json ]]; then
        program=("qlora_dist.$2" --deepspeed "$root/deepspeed_configs/$1.json")
    elif [[ $1 =~ ^(ddp|fsdp|fsdp1|hsdp)(_offload)?$ ]]; then
        program=("qlora_dist.$2" --strategy "${BASH_REMATCH[1]}")
        if [[ $1 == *_offload ]]; then program+=(--offload true); fi
    else
        refuse_name "$1"
    fi
}

# Sets `processes` to one for each device that the job may use, or to one on a CPU.
count_processes() {
    local count='from qlora_dist.runtime.device import count_devices; print(count_devices() or 1)'
    # shellcheck disable=SC2034  # The caller reads it.
    processes=${NPROC_PER_NODE:-$("$python" -c "$count" | tail -n 1)}
}

free_port() {
    "$python" -c 'import socket; probe = socket.socket(); probe.bind(("", 0)); print(probe.getsockname()[1])'
}

# Sets `child_code`. A trapped signal makes `wait` return early.
wait_for_child() {
    while kill -0 "$child" 2>/dev/null; do wait "$child"; done
    wait "$child"
    child_code=$?
    child=
}

# Only the first signal: a launcher that gets several leaves without waiting for its ranks to save.
forward() {
    if [[ -z $received && -n ${child:-} ]]; then kill -s "$1" "$child" 2>/dev/null; fi
    received=SIG$1
}

forward_signals() {
    trap 'forward TERM' TERM HUP
    trap 'forward INT' INT
    trap 'forward USR1' USR1
}

# Slurm signals the launcher and the ranks itself. A script only has to outlive their save.
note_slurm_signals() {
    trap 'received=SIGTERM' TERM
    trap 'received=SIGINT' INT
}

# Runs torchrun's or accelerate's module to its end, and sets `child_code`.
run_launcher() {
    child_code=1
    if [[ -z $received ]]; then
        # By default SIGUSR1 kills a launcher, and other signals leave the ranks 30 seconds to save.
        PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
            TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600} \
            OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} \
            "$python" "$launch_dir/quiet_launcher.py" "$@" &
        child=$!
        wait_for_child
    fi
    # A signal that comes before the ranks listen leaves no status from them, and still is no crash.
    if [[ -n $received && $child_code -ne 0 ]] && ! read_statuses | grep -qv '^0 '; then
        echo "75 $received" >"$QLORA_DIST_STATUS_DIR/rank-none"
    fi
}

make_status_dir() {
    QLORA_DIST_STATUS_DIR=$(mktemp -d) || exit 1
    export QLORA_DIST_STATUS_DIR
    trap 'rm -rf "$QLORA_DIST_STATUS_DIR"' EXIT
}

# Each rank leaves "CODE REASON", because the launchers turn every exit code into 1.
read_statuses() { cat "$QLORA_DIST_STATUS_DIR"/rank-* 2>/dev/null || true; }

# Sets `code` and `reason` from the launcher's exit code and the ranks' statuses.
judge() {
    local outcome line
    code=$(($1 != 0)) reason=-
    # Causes before consequences: a deliberate end can crash a peer, and a crash gets the peers a SIGTERM.
    for outcome in '2 ' '3 ' '4 ' '5 ' '75 stop_file' '75 SIGINT' '75 time_limit' '75 SIGUSR1' '1 ' '75 '; do
        if line=$(grep -m 1 "^$outcome" <<<"$2"); then
            # shellcheck disable=SC2034  # slurm.sh reads the reason.
            read -r code reason <<<"$line"
            return
        fi
    done
}

may_restart() {
    restarts=$((${restarts:-0} + 1))
    if ((restarts > max_restarts)); then
        say "The run crashed, and has no restart left (MAX_RESTARTS=$max_restarts)."
        return 1
    fi
    say "The run crashed. Restart $restarts of $max_restarts goes on from the last checkpoint."
}

# Calls the script's `start` until the run ends for a reason other than a crash, and exits with its code.
supervise() {
    export QLORA_DIST_LAUNCH_ID=${QLORA_DIST_LAUNCH_ID:-$HOSTNAME-$$-$(date +%s)}
    make_status_dir
    forward_signals
    while true; do
        start "$@"
        judge "$child_code" "$(read_statuses)"
        if [[ $code -ne 1 || -n $received ]] || ! may_restart; then exit "$code"; fi
        rm -f "$QLORA_DIST_STATUS_DIR"/rank-*
    done
}
