#!/bin/bash
# Joins the shards in OUT and reports on them:  sbatch jobs/merge.sbatch OUT
#SBATCH --job-name=specfed-merge
#SBATCH --ntasks=1
#SBATCH --mem=4G
#SBATCH --time=01:00:00
set -euo pipefail
source jobs/common.sh

"$PYTHON" -m specfed_mpi.merge "$1"
"$PYTHON" -m specfed_mpi.report "$1"
