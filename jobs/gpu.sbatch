#!/bin/bash
# One GPU per worker. Rank 0 shares one for the draft, and needs none without a draft:
#   sbatch -A ACCOUNT -p PARTITION jobs/gpu.sbatch [flags of the run]
# For N nodes of G workers, add --nodes=N --gpus-per-node=G --ntasks=N*G+1 before the script's name.
# The job runs offline, so first run `python -m specfed_mpi.download` with the same flags.
#SBATCH --job-name=specfed
#SBATCH --ntasks=3
#SBATCH --nodes=1
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --mem-per-cpu=12G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
source jobs/common.sh

run_or_requeue --device cuda --out "runs/$SLURM_JOB_ID" "$@"
