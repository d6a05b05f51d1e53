"""Selects the device and the batch size of a JAX function from a count of its operations, never a timing."""

import math
from typing import Any, NamedTuple

from jax.extend.core import jaxprs_in_params


class PlacementConfig(NamedTuple):
    """Orders of magnitude, for a CPU core and a GPU."""

    cpu_nanoseconds_per_element: float = 0.5
    gpu_nanoseconds_per_call: float = 200_000  # for the transfers and the synchronisation
    gpu_nanoseconds_per_operation: float = 1_000  # a kernel launch, shared by the operations that XLA fuses
    live_array_count: int = 4  # copies of the largest intermediate array that exist at once
    memory_fraction: float = 0.25  # of the device's, for those
    max_chunk_size: int = 4096  # points; more than any batch of the refiners


PLACEMENT = PlacementConfig()


class GraphCost(NamedTuple):
    """Of one point."""

    element_count: float  # that all operations write
    operation_count: float  # that run in sequence
    max_array_size: int


def measure_graph(jaxpr: Any) -> GraphCost:
    """Count each step of a scan, and one iteration of a loop whose length is unknown."""
    element_count, operation_count, max_array_size = 0.0, 0.0, 1
    for equation in jaxpr.eqns:
        costs = [measure_graph(inner) for inner in jaxprs_in_params(equation.params)]
        if not costs:
            size = max((math.prod(output.aval.shape) for output in equation.outvars), default=0)
            costs = [GraphCost(size, 1, size)]
        repeat_count = equation.params["length"] if equation.primitive.name == "scan" else 1
        element_count += repeat_count * sum(cost.element_count for cost in costs)
        operation_count += repeat_count * sum(cost.operation_count for cost in costs)
        max_array_size = max(max_array_size, *(cost.max_array_size for cost in costs))
    return GraphCost(element_count, operation_count, max_array_size)


def prefers_accelerator(cost: GraphCost, point_count: int) -> bool:
    """Return whether a call on `point_count` points should take a GPU less time than the CPU."""
    config = PLACEMENT
    latency = config.gpu_nanoseconds_per_call + config.gpu_nanoseconds_per_operation * cost.operation_count
    return point_count * cost.element_count * config.cpu_nanoseconds_per_element > latency


def select_chunk_size(cost: GraphCost, memory_bytes: int) -> int:
    """Return the most points, a power of two, whose float64 intermediate arrays fit an accelerator."""
    point_bytes = 8 * PLACEMENT.live_array_count * cost.max_array_size
    point_count = max(int(PLACEMENT.memory_fraction * memory_bytes / point_bytes), 1)
    return min(2 ** (point_count.bit_length() - 1), PLACEMENT.max_chunk_size)
