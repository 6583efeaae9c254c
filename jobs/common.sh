# Sourced by the job scripts, which are submitted from the checkout's root.

PYTHON=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python)}
# Compute nodes often have no internet. Run `python -m specfed_mpi.download` first.
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
# Some Slurm versions do not hand sbatch's --cpus-per-task on to srun.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

# Prints the srun plug-in that fits the MPI library. SLURM_MPI_TYPE overrides it.
mpi_plugin() {
    "$PYTHON" -c "
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print('pmix' if 'Open MPI' in MPI.Get_library_version() else 'pmi2')"
}

# Becomes a step that runs a module on every rank.
on_ranks() {
    exec srun --mpi="${SLURM_MPI_TYPE:-$(mpi_plugin)}" --kill-on-bad-exit=1 "$PYTHON" -m "$@"
}

# Slurm warns this shell ahead of the time limit, and the shell tells the ranks.
warned=0
trap 'warned=1; scancel --signal=USR1 "$(this_job)" || true' USR1

# Runs the job with the given flags. After a signal it requeues itself, and the next attempt
# resumes from the same --out.
run_or_requeue() {
    local code=0
    # MPICH names its shared memory by job and step, and hangs on what a killed attempt left there.
    # Empty steps give each attempt a step number of its own.
    for _ in $(seq "${SLURM_RESTART_COUNT:-0}"); do srun --mpi=none true; done
    on_ranks specfed_mpi.run "$@" &
    local step=$!
    while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done  # a trap interrupts wait
    wait "$step" || code=$?
    # A warning that comes before the ranks have signal handlers kills them, and srun reports that.
    if [ "$code" = 75 ] || { [ "$warned" = 1 ] && [ "$code" -gt 128 ]; }; then
        # scancel signals the ranks too, but a cancelled job is no longer RUNNING.
        if [[ $(scontrol show job "$(this_job)") == *JobState=RUNNING* ]]; then
            scontrol requeue "$(this_job)"
        fi
    fi
    return "$code"
}

# An array's last task shares its SLURM_JOB_ID with the whole array.
this_job() {
    echo "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
}
