#!/bin/bash
# One shard of a large data set. jobs/submit_shards.sh submits these, and the merge after them.
#SBATCH --job-name=specfed-shard
#SBATCH --nodes=1
#SBATCH --ntasks=3
#SBATCH --cpus-per-task=4
#SBATCH --mem=24G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
source jobs/common.sh

run_or_requeue "${@:3}" --out "$1" --shard "$SLURM_ARRAY_TASK_ID/$2"
