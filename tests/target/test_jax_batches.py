import jax.numpy as jnp
import numpy as np

from vbrefine.target import jax_batches
from vbrefine.target.jax_batches import JaxBatches
from vbrefine.target.layout import Block, Layout


def compute_group_log_density(values, data):
    group, y = data
    return [-jnp.sum((y - values["effect"][group]) ** 2) / 2]


def test_indexed_gradient_is_correct_and_bitwise_reproducible():
    """Reproducibility can fail only on a GPU, whose scatter-add is nondeterministic by default."""
    rng = np.random.default_rng(0)
    group, y, points = rng.integers(1000, size=200_000), rng.normal(size=200_000), rng.normal(size=(3, 1000))
    batches = JaxBatches(compute_group_log_density, Layout([Block("effect", (1000,))]), True, (group, y))
    first_gradient, *repeated_gradients = (batches(points)[1] for _ in range(4))
    np.testing.assert_allclose(first_gradient[0], np.bincount(group, y - points[0, group], 1000), atol=1e-9)
    assert all(np.array_equal(first_gradient, gradient) for gradient in repeated_gradients)


def test_empty_batch_has_output_shapes():
    batches = JaxBatches(
        compute_group_log_density, Layout([Block("effect", (3,))]), True, (np.arange(3), np.ones(3))
    )
    assert [output.shape for output in batches(np.zeros((0, 3)))] == [(0,), (0, 3)]


def test_wide_chunks_give_every_point_its_value():
    y, points = np.arange(3.0), np.random.default_rng(0).normal(size=(90, 3))
    layout = Layout([Block("effect", (3,))])
    batches = JaxBatches(compute_group_log_density, layout, True, (np.arange(3), y), wide_chunks=True)
    for count in (1, 16, 17, 32, 48, 49, 90):
        np.testing.assert_allclose(batches(points[:count])[1], y - points[:count], strict=True)


def test_experimental_option_is_used_unless_xla_rejects_it(monkeypatch):
    select_options = jax_batches.select_xla_options.__wrapped__
    assert jax_batches.DOT_ONLY_XLA_OPTIONS.items() <= select_options().items()
    monkeypatch.setattr(jax_batches, "DOT_ONLY_XLA_OPTIONS", {"xla_cpu_removed_option": "value"})
    assert select_options() == jax_batches.DETERMINISTIC_XLA_OPTIONS
