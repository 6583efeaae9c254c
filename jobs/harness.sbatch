#!/bin/bash
# lm-evaluation-harness:  sbatch -A ACCOUNT -p PARTITION jobs/harness.sbatch [the harness's flags]
# For M workers, add --ntasks=M+1 before the script's name.
#SBATCH --job-name=specfed-harness
#SBATCH --nodes=1
#SBATCH --ntasks=3
#SBATCH --cpus-per-task=4
#SBATCH --mem=24G
#SBATCH --time=04:00:00
#SBATCH --no-requeue
set -euo pipefail
source jobs/common.sh

on_ranks specfed_mpi.harness --output_path "runs/$SLURM_JOB_ID" "$@"
