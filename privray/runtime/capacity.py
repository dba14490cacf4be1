"""What the cluster has, and what its autoscaler could add."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from privray.runtime.cluster import connect

Result = TypeVar("Result")


@dataclass(frozen=True)
class Capacity:
    """Each kind of node's resources, and how many there can be. `can_grow` means an unknown number more."""

    nodes: list[tuple[dict[str, float], int]]
    can_grow: bool = False

    @staticmethod
    def of_autoscaler(config: dict[str, Any]) -> "Capacity | None":
        """Read an autoscaler's config, or give None if that leaves out a kind's resources."""
        kinds = config.get("available_node_types", {})
        if not kinds or not all("resources" in kind for kind in kinds.values()):
            return None
        left, nodes = config.get("max_workers", 1 << 20), []
        for name, kind in sorted(kinds.items(), key=lambda item: -item[1]["resources"].get("GPU", 0)):
            count = min(left, kind.get("max_workers", left))
            left -= count
            if count := count + (name == config.get("head_node_type")):
                nodes.append((kind["resources"], count))
        return Capacity(nodes)

    def total(self, resource: str) -> float:
        return sum(resources.get(resource, 0) * count for resources, count in self.nodes)

    def largest(self, resource: str) -> float:
        return max((resources.get(resource, 0) for resources, _ in self.nodes), default=0)

    def room_for(self, resource: str, each: float) -> int:
        """How many actors fit, if one cannot span nodes."""
        return sum(int(resources.get(resource, 0) // each) * count for resources, count in self.nodes)

    def grown_for(self, actors: int, resource: str, each: float) -> "Capacity":
        """With the nodes that an autoscaler, if there is one, would have to add for so many actors."""
        missing = actors - self.room_for(resource, each)
        if not self.can_grow or missing <= 0:
            return self
        return Capacity([*self.nodes, ({"CPU": 1, resource: each}, missing)], can_grow=True)


def live_capacity() -> Capacity:
    connect()
    import ray

    return Capacity([(node["Resources"], 1) for node in ray.nodes() if node["Alive"]])


def find_capacity() -> Capacity:
    """The most that the cluster can ever have."""
    live = live_capacity()
    import yaml
    from ray._private.worker import global_worker
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    # Only an autoscaler gives nodes an instance id. Ray has no public call that shows it.
    if not any(node.instance_id for node in get_cluster_resource_state(global_worker.gcs_client).node_states):
        return live
    # Nor does Ray tell a job its autoscaler's limits. Its launcher leaves them in this file, on the head.
    file = Path.home() / "ray_bootstrap_config.yaml"
    limits = Capacity.of_autoscaler(yaml.safe_load(file.read_bytes()) or {}) if file.exists() else None
    return limits or Capacity(live.nodes, can_grow=True)


def on_each_node(function: Callable[[], Result]) -> dict[str, Result]:
    """Run a function on each live node, and give the results by the nodes' names."""
    connect()
    import ray
    from ray.exceptions import RayError, RayTaskError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(num_cpus=0, max_retries=0)(lambda: function())
    calls = {
        f"{node['NodeManagerAddress']} ({node['NodeID'][-6:]})": task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote()
        for node in ray.nodes()
        if node["Alive"]
    }
    results = {}
    for name, call in calls.items():
        try:
            results[name] = ray.get(call)
        except RayTaskError:
            raise
        except RayError:
            continue
    return results
