"""Dividing ranks among nodes, and the environment variables that tell each rank its place. These are pure."""

RankVariables = dict[int, dict[str, str]]
"""For each rank on one node, the variables that are added to its environment."""


def divide_ranks(ranks: int, nodes: int) -> list[int]:
    """Return how many ranks each node gets, as evenly as possible, with the fuller nodes first."""
    per_node, remainder = divmod(ranks, nodes)
    return [per_node + 1 if index < remainder else per_node for index in range(nodes)]


def rank_variables(first_rank: int, local_ranks: int, world_size: int, node_rank: int) -> RankVariables:
    """Return torch.distributed's variables for a node's `local_ranks` ranks, which are numbered from `first_rank`."""
    return {
        first_rank + local_rank: {
            "RANK": str(first_rank + local_rank),
            "LOCAL_RANK": str(local_rank),
            "WORLD_SIZE": str(world_size),
            "LOCAL_WORLD_SIZE": str(local_ranks),
            "NODE_RANK": str(node_rank),
        }
        for local_rank in range(local_ranks)
    }


def worker_variables() -> RankVariables:
    """Return the variables of a worker: it is one process, which counts as rank 0, and it joins no process group."""
    return {0: {}}
