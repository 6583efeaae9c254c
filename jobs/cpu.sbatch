#!/bin/bash
# One CPU node:  sbatch -A ACCOUNT -p PARTITION jobs/cpu.sbatch [flags of the run]
# For M workers, add --ntasks=M+1 before the script's name.
#SBATCH --job-name=specfed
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

run_or_requeue --out "runs/$SLURM_JOB_ID" "$@"
