#!/usr/bin/env bash
# Run one job spec on a Slurm allocation, from the clone, with PrivRay's environment active:
#   sbatch --nodes=4 cluster/slurm.sbatch jobs/privdpo-32b.yaml --set data=… --set held_out=… --set out=…
# Every node must see PRIVRAY_HOME and the output, and PRIVRAY_LEDGER must name PostgreSQL or the budget service.
# If Slurm requeues the job, it goes on from where it stopped, at no new cost.
#SBATCH --job-name=privray --exclusive --ntasks-per-node=1 --gpus-per-node=8 --requeue
set -euo pipefail
: "${PRIVRAY_LEDGER:?set PRIVRAY_LEDGER to a ledger that every node can reach}"
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address_of() { getent ahostsv4 "$1" | awk '{print $1; exit}'; }
start() { srun --nodes=1 --ntasks=1 --overlap --nodelist="$1" cluster/start-node.sh "$(address_of "$1")" "${@:2}" & }
wait_for_nodes() {
  local counting='import ray, sys; ray.init(sys.argv[1]); sys.exit(sum(n["Alive"] for n in ray.nodes()) < int(sys.argv[2]))'
  for _ in $(seq 60); do
    python -c "$counting" "$head" "$1" 2>/dev/null && return
    sleep 5
  done
  echo "fewer than $1 nodes joined Ray" >&2
  return 1
}

# Slurm runs this script on the first node, which is therefore the head.
head=$(address_of "${hosts[0]}"):6379
start "${hosts[0]}"
wait_for_nodes 1
for host in "${hosts[@]:1}"; do start "$host" "$head"; done
wait_for_nodes "${#hosts[@]}"
privray submit "$@" --address http://127.0.0.1:8265
