#!/bin/bash
# The paper's study, one array task per temperature, into OUT/temperature-T:
#   sbatch -A ACCOUNT -p PARTITION jobs/study.sbatch OUT --config jobs/study.toml
# For the paper's own models, use jobs/paper.toml and ask for --mem=96G.
#SBATCH --job-name=specfed-study
#SBATCH --array=0-2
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

temperatures=(0.8 1.0 1.2)
temperature=${temperatures[SLURM_ARRAY_TASK_ID]}
out=${1:?give the output folder first}
run_or_requeue "${@:2}" --temperature "$temperature" --out "$out/temperature-$temperature"
