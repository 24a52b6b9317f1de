#!/usr/bin/env bash
# From the repository's root, with the environment active and the checkout on a shared file system:
#   sbatch recipes/qwen3-32b/train.slurm --dataset_name rollouts.jsonl
#SBATCH --job-name=martingale
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# The single quotes leave SLURM_NODEID for each node's own shell to fill in.
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file accelerate_configs/zero3_multinode.yaml \
    --num_machines "$SLURM_NNODES" \
    --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --main_process_ip "$first_node" \
    --main_process_port 29500 \
    recipes/martingale.py --config recipes/qwen3-32b/lora.yaml "$@"
