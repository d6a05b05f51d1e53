"""The choice of a device and a batch size, which needs no accelerator to test."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vbrefine.target.jax_placement import measure_graph, prefers_accelerator, select_chunk_size


def measure_regression(row_count):
    def compute_log_density(slope, design):
        return -jnp.logaddexp(0, design @ slope).sum()

    design = jax.ShapeDtypeStruct((row_count, 10), np.float32)
    return measure_graph(jax.make_jaxpr(jax.grad(compute_log_density))(np.zeros(10), design).jaxpr)


@pytest.mark.parametrize(("row_count", "expected"), [(500, False), (200_000, True)])
def test_only_large_regression_uses_accelerator(row_count, expected):
    assert prefers_accelerator(measure_regression(row_count), 8) == expected


def test_long_recursion_stays_on_cpu_unlike_same_work_in_parallel():
    def run_recursion(values):
        return jax.lax.scan(lambda total, row: (jnp.tanh(total + row), None), values[0], values)[0]

    values = np.zeros((100_000, 4))
    sequential = measure_graph(jax.make_jaxpr(run_recursion)(values).jaxpr)
    parallel = measure_graph(jax.make_jaxpr(lambda x: jnp.tanh(x + x))(values).jaxpr)
    assert sequential.element_count == pytest.approx(parallel.element_count, rel=0.01)
    assert not prefers_accelerator(sequential, 8)
    assert prefers_accelerator(parallel, 8)


@pytest.mark.parametrize(("row_count", "expected"), [(20_000, 4096), (1_000_000, 128), (10**9, 1)])
def test_chunk_fits_memory(row_count, expected):
    assert select_chunk_size(measure_regression(row_count), 24 * 2**30) == expected
