#!/usr/bin/env bash
# Run one node of a Ray cluster for PrivRay, in the foreground, with authentication on and telemetry off.
#   RAY_AUTH_TOKEN=... cluster/start-node.sh THIS_NODES_IP                  # the head
#   RAY_AUTH_TOKEN=... cluster/start-node.sh THIS_NODES_IP HEAD_IP:6379     # any other node
# Flags for `ray start`, such as --num-cpus=0, may follow.
set -euo pipefail
ip=${1:?give the IP address of this node}
: "${RAY_AUTH_TOKEN:?set RAY_AUTH_TOKEN to one secret on all nodes}"
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled:
export HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1
# Ray would run its workers below every other program on this machine.
export RAY_worker_niceness=${RAY_worker_niceness:-0}

# Workers on CPUs would otherwise listen where this host's name points, which is often loopback.
interface=$(ip -o address show to "$ip" 2>/dev/null | awk '{print $2; exit}') || true
[ -z "$interface" ] || export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-$interface}

# Ray opens its own folder, with its logs and spilled objects, to all users; so it goes inside a closed one.
private=/tmp/privray-$(id -u)
install -d -m 700 "$private"
# Ray asks the clouds' metadata addresses who hosts it, unless this file exists.
[ -e ~/ray_bootstrap_config.yaml ] || echo '{}' > ~/ray_bootstrap_config.yaml

shift
if [[ ${1:--} != -* ]]; then
  exec ray start --block --node-ip-address="$ip" --address "$@"
fi
# The Jobs API shares the dashboard's port, and stays on loopback. Reach it through an SSH tunnel.
exec ray start --block --node-ip-address="$ip" --head --port=6379 --dashboard-host=127.0.0.1 --temp-dir="$private/ray" "$@"
