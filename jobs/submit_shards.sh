#!/bin/bash
# Splits a run into N shards, then merges them and writes the report:
#   SBATCH_ACCOUNT=ACCOUNT SBATCH_PARTITION=PARTITION jobs/submit_shards.sh OUT N [flags of the run]
# Submitting it again runs only what is left.
set -euo pipefail
out=${1:?give the output folder}
count=${2:?give the number of shards}

array=$(sbatch --parsable --array="0-$((count - 1))" jobs/shard.sbatch "$@")
# afterany: if a shard failed, the merge runs and says which, where afterok would wait for ever.
sbatch --dependency="afterany:${array%%;*}" jobs/merge.sbatch "$out"
