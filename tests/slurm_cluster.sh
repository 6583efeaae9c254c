#!/bin/bash
# A one-machine Slurm with its files in the folder $1. Run it as the first process of new network,
# mount and PID namespaces, so that it reaches nothing else and all of it ends with this script.
set -euo pipefail
cd "$1"
mount -t tmpfs none /dev/shm  # job ids start again at 1, and MPICH names its memory by them
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # Slurm's address look-up needs one besides 127.0.0.1
host=$(hostname -s)
mkdir state spool
cat > slurm.conf <<CONF
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$PWD/munge.socket
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
SlurmctldLogFile=$PWD/slurmctld.log
SlurmdLogFile=$PWD/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
NodeName=$host NodeAddr=127.0.0.1 CPUs=12 RealMemory=200000 Gres=gpu:3
PartitionName=test Nodes=ALL Default=YES
CONF
echo CgroupPlugin=cgroup/v1 > cgroup.conf
# Stand-ins, so that the GPU script can be scheduled.
for number in 0 1 2; do mknod "gpu$number" c 1 3; done
echo "Name=gpu File=$PWD/gpu[0-2]" > gres.conf
head -c 128 /dev/urandom > munge.key
chmod 600 munge.key
export SLURM_CONF=$PWD/slurm.conf
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" \
    --pid-file="$PWD/munged.pid" --log-file="$PWD/munged.log" --seed-file="$PWD/munged.seed"
slurmctld -D &
slurmd -D &
wait
