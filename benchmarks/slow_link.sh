#!/bin/bash
# Runs each rank in its own network namespace, with each worker's link limited in both directions.
# Needs root, iproute2 and MPICH.   slow_link.sh RATE|ROUND_TRIP|open WORKERS COMMAND...
# A round trip, such as 100ms or 0ms, also gives each worker a core of its own.
# If RANK_FOLDERS is set, rank N starts in RANK_FOLDERS/N. The last lines give each link's bytes.
set -euo pipefail
if [ -z "${INSIDE_NAMESPACE:-}" ]; then
    INSIDE_NAMESPACE=1 exec unshare --net --mount "$0" "$@"
fi
rate=$1 workers=$2
shift 2
mkdir -p /run/netns
mount -t tmpfs none /run/netns
ip link set lo up
ip link add bridge0 type bridge
ip link set bridge0 up
ranks=()
trap 'jobs -p | xargs -r kill' EXIT
for rank in $(seq 0 "$workers"); do
    ip netns add "rank$rank"
    ip link add "port$rank" type veth peer name eth0 netns "rank$rank"
    bridge=bridge0 cores=()
    if [ "$rank" != 0 ] && [[ $rate == *ms ]]; then
        cores=(taskset -c $(((rank - 1) % $(nproc))))
        if [ "$rate" != 0ms ]; then
            bridge=bridge$rank
            ip link add "$bridge" up type bridge
            ip tuntap add "near$rank" mode tap
            ip tuntap add "far$rank" mode tap
            ip link set "near$rank" master "$bridge" up
            ip link set "far$rank" master bridge0 up
            python3 "$(dirname "$0")/delay.py" "near$rank" "far$rank" $((${rate%ms} / 2)) &
        fi
    fi
    ip link set "port$rank" master "$bridge" up
    ip -n "rank$rank" address add "10.77.0.$((rank + 1))/24" dev eth0
    ip -n "rank$rank" link set eth0 up
    ip -n "rank$rank" link set lo up
    if [ "$rank" != 0 ] && [[ $rate == *bit ]]; then
        shape=(root tbf rate "$rate" burst 16kb latency 400ms)
        tc qdisc add dev "port$rank" "${shape[@]}"
        tc -n "rank$rank" qdisc add dev eth0 "${shape[@]}"
    fi
    folder=${RANK_FOLDERS:+$RANK_FOLDERS/$rank}
    ranks+=(: -n 1 -wdir "${folder:-$PWD}" ip netns exec "rank$rank" "${cores[@]}" "$@")
done
# With fewer of these, MPICH bypasses the links through shared memory.
MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp FI_TCP_IFACE=eth0 mpirun "${ranks[@]:1}"
for rank in $(seq 1 "$workers"); do
    echo "link $rank sent $(ip netns exec "rank$rank" cat /sys/class/net/eth0/statistics/tx_bytes)"
done
