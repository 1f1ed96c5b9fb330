#!/usr/bin/env bash
# Train with FSDP. A first argument picks another config, such as hsdp or fsdp_offload, or runs doctor.
#
#     sbatch launch/fsdp.sbatch --base_model MODEL --dataset DATA --output_dir OUT
#     sbatch --nodes 4 launch/fsdp.sbatch hsdp --config RECIPE.yaml
#
# A command may come before the flags: sft, dpo, kto, grpo, reward, distill or sweep.
# launch/submit.sh checks the job before it queues.
#
# Most clusters need these two. Fill them in and remove one # from each, or give them to sbatch.
##SBATCH --account=YOUR_ACCOUNT
##SBATCH --partition=YOUR_GPU_PARTITION
#SBATCH --job-name=qlora-fsdp
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --output=%x-%j.log
# Five minutes before the limit the run saves, and the job goes back into the queue with the same log.
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Load modules or activate an environment here, unless you submit from one.

# sbatch runs a copy of this file, so ask Slurm where the original is.
submitted=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')
launch_dir=${LAUNCH_DIR:-$(dirname "${submitted%%.sbatch *}")}
if [[ ! -f $launch_dir/slurm.sh ]]; then
    printf 'Error: %s has no slurm.sh.\nFix: Set LAUNCH_DIR to the launch/ folder.\n' "$launch_dir" >&2
    exit 2
fi
exec bash "$launch_dir/slurm.sh" fsdp "$@"
