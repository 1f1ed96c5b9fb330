#!/usr/bin/env bash
# Merge an adapter on a CPU node once its training job has succeeded, so that no GPU waits for the merge.
#
#     job=$(sbatch --parsable launch/fsdp.sbatch --base_model MODEL --dataset DATA --output_dir OUT)
#     sbatch --dependency "afterok:${job%%;*}" launch/merge.sbatch --adapter OUT --output_dir OUT/merged
#
# A training job that requeues itself keeps its number, so this one waits for its last part.
# Memory follows the largest block or embedding matrix, not the model: see docs/merging.md.
#
# Most clusters need these two. Fill them in and remove one # from each, or give them to sbatch.
##SBATCH --account=YOUR_ACCOUNT
##SBATCH --partition=YOUR_CPU_PARTITION
#SBATCH --job-name=qlora-merge
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --output=%x-%j.log
# If training fails, leave the queue instead of waiting for ever.
#SBATCH --kill-on-invalid-dep=yes

# Load modules or activate an environment here, unless you submit from one.

export CUDA_VISIBLE_DEVICES=""
export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}
exec "${PYTHON:-python3}" -m qlora_dist merge "$@"
