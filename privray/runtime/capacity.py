"""What the cluster has, and whether an autoscaler could add to it."""

from dataclasses import dataclass

from privray.runtime.cluster import connect


@dataclass(frozen=True)
class Capacity:
    """Each kind of node's resources, and how many there are. Ray does not tell a job its autoscaler's limits."""

    nodes: list[tuple[dict[str, float], int]]
    can_grow: bool = False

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


def find_capacity() -> Capacity:
    connect()
    import ray
    from ray._private.worker import global_worker
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    # Only an autoscaler gives nodes an instance id. Ray has no public call that shows it.
    can_grow = any(node.instance_id for node in get_cluster_resource_state(global_worker.gcs_client).node_states)
    return Capacity([(node["Resources"], 1) for node in ray.nodes() if node["Alive"]], can_grow)
