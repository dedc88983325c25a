#!/usr/bin/env bash
# From the checkout, with its environment active: sbatch --nodes 4 configs/slurm.sbatch /data -a wavs speech_tokens
#SBATCH --job-name=loaderbench
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=00:30:00
set -euo pipefail

# A task for each GPU. Unbound, a node's tasks share all its CPUs, as torchrun's ranks do.
srun --kill-on-bad-exit --cpu-bind=none python bench/run.py "$@" -o "results/run-slurm-$SLURM_JOB_ID.json"
