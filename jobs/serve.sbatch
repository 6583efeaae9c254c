#!/bin/bash
# The OpenAI server:  sbatch -A ACCOUNT -p PARTITION jobs/serve.sbatch [flags of the server]
# Export SPECFED_API_KEY first. For M workers, add --ntasks=M+1 before the script's name.
#SBATCH --job-name=specfed-serve
#SBATCH --nodes=1
#SBATCH --ntasks=3
#SBATCH --cpus-per-task=4
#SBATCH --mem=24G
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --no-requeue
set -euo pipefail
source jobs/common.sh

# Other users of the node can reach even its loopback address.
: "${SPECFED_API_KEY:?Export a secret under this name, and give it to clients as their API key.}"
# Rank 0 runs on the same node as this script.
on_ranks specfed_mpi.serve --host "$(hostname)" "$@"
