"""What the cluster could ever supply: its nodes, and those that its autoscaler may add."""

from dataclasses import dataclass

from privray.runtime.cluster import connect

# Stands for a node group with no limit.
_MANY = 1000


@dataclass(frozen=True)
class Capacity:
    """Each kind of node's resources, and how many there can be."""

    nodes: list[tuple[dict[str, float], int]]

    def total(self, resource: str) -> float:
        return sum(resources.get(resource, 0) * count for resources, count in self.nodes)

    def largest(self, resource: str) -> float:
        return max((resources.get(resource, 0) for resources, count in self.nodes if count), default=0)

    def room_for(self, resource: str, each: float) -> int:
        """How many actors fit, if one cannot span nodes."""
        return sum(int(resources.get(resource, 0) // each) * count for resources, count in self.nodes)


def find_capacity() -> Capacity:
    connect()
    import ray
    from ray._private.state import state

    # Ray has no public call for this. Ray Data sizes its own requests by the same one.
    config = state.get_cluster_config()
    if config and config.node_group_configs:
        groups = config.node_group_configs
        return Capacity([(dict(g.resources), _MANY if g.max_count < 0 else g.max_count) for g in groups])
    return Capacity([(node["Resources"], 1) for node in ray.nodes() if node["Alive"]])
