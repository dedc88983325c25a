#!/usr/bin/env bash
# From the checkout, with its environment active: sbatch --nodes 4 configs/slurm.sbatch /data -a wavs speech_tokens
#SBATCH --job-name=loaderbench
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=00:30:00
set -euo pipefail

FIRST_HOST=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export FIRST_HOST

# In single quotes, so that each node fills in its own number.
srun --kill-on-bad-exit bash -c 'exec accelerate launch --config_file configs/accelerate/multi-node.yaml \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$FIRST_HOST" \
    bench/run.py "$@" -o "results/run-slurm-$SLURM_JOB_ID.json"' loaderbench "$@"
