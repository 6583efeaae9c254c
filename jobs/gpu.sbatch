#!/bin/bash
# One GPU per rank, on as many nodes as that takes:
#   sbatch -A ACCOUNT -p PARTITION jobs/gpu.sbatch [flags of the run]
# For M workers, add --ntasks=M+1 before the script's name.
#SBATCH --job-name=specfed
#SBATCH --ntasks=3
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=12G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
source jobs/common.sh

run_or_requeue --device cuda --out "runs/$SLURM_JOB_ID" "$@"
