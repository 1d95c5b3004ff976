"""Connected components of a graph of posts."""

import numpy as np


def find_components(sources: np.ndarray, targets: np.ndarray, node_count: int) -> np.ndarray:
    """Returns the component id (node_count,) of each node, given undirected edges (E,)."""
    # SciPy is slow to import, and only cross-validation needs it.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(sources), bool), (sources, targets)), (node_count, node_count))
    return connected_components(graph, directed=False)[1]


def find_first_members(component_ids: np.ndarray) -> np.ndarray:
    """Returns, for each element, the index of the first element of its component."""
    return np.unique(component_ids, return_index=True)[1][component_ids]
