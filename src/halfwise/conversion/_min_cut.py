"""Choosing the types that need the fewest casts, as a minimum cut."""

from collections.abc import Collection, Iterable

import numpy as np

# Members are numbered. Two stand for the fixed types, and those from FIRST_FREE up may take either.
HALF, WIDE, FIRST_FREE = 0, 1, 2

# SciPy's capacities are 32-bit, and a residual can be twice a capacity.
_MOST_TOTAL = 1 << 28


def half_side(
    count: int, nets: Iterable[tuple[int, Collection[int]]], preferred: Iterable[int] = ()
) -> set[int]:
    """Return which of `count` members are half, at the least total cost.

    Each net is one value: what casting it costs, and the members that write or read it. The cost
    is paid once if they differ in type. Of several cheapest answers, this gives the one with the
    most of `preferred` in half, and the fewest of the others.
    """
    from scipy.sparse import csgraph, csr_array

    open_nets = [(c, net) for c, net in nets if len(net) > 1 and not (HALF in net and WIDE in net)]
    unit = -(-sum(cost for cost, _ in open_nets) // _MOST_TOTAL) or 1
    edges, size = [], count
    for cost, net in open_nets:
        capacity = -(-cost // unit)
        if len(net) == 2:
            a, b = net
            edges += [(a, b, capacity), (b, a, capacity)]
        else:  # Whichever members disagree, all flow between them passes one edge.
            entry, way_out, size = size, size + 1, size + 2
            edges.append((entry, way_out, capacity))
            for member in net:
                edges += [(member, entry, capacity), (way_out, member, capacity)]

    def matrix(triples: list[tuple[int, int, int]]) -> "csr_array":
        starts, ends, weights = np.array(triples, np.int32).reshape(-1, 3).T
        return csr_array((weights, (starts, ends)), shape=(size, size))

    def reachable(links: "csr_array", start: int) -> set[int]:
        return set(csgraph.breadth_first_order(links, start, return_predecessors=False).tolist())

    capacities = matrix(edges)
    residual = capacities - csgraph.maximum_flow(capacities, HALF, WIDE).flow
    residual.eliminate_zeros()
    # Any set that no residual edge leaves is a minimum cut.
    must_be_wide = reachable(residual.T.tocsr(), WIDE)
    pulls = matrix([(HALF, member, 1) for member in preferred if member not in must_be_wide])
    return {member for member in reachable(residual + pulls, HALF) if member < count}
