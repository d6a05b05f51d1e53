"""Batched evaluation of a JAX function of one point, compiled for fixed chunks of a batch. For adapters."""

import logging
from collections.abc import Callable, Sequence
from copy import copy
from functools import cache, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from vbrefine.arrays import Array, split_into_slices
from vbrefine.target.jax_placement import measure_graph, prefers_accelerator, select_chunk_size
from vbrefine.target.layout import Layout
from vbrefine.threads import map_on_cores

logger = logging.getLogger(__name__)


class BatchConfig(NamedTuple):
    """How a batch is divided into compiled calls and thread-pool tasks."""

    # Points per call. It equals the default chain count, so that a sampler's batches need no padding.
    chunk_size: int = 8
    # Points per call with `wide_chunks`. A matrix product takes half the time per point that it does for 8.
    wide_chunk_size: int = 32
    # On an accelerator, a wide chunk may be this many times the points that it is called on; empirical.
    max_accelerator_padding: int = 16
    # Calls per task, to amortise the cost of scheduling it; empirical.
    chunks_per_task: int = 8
    # Elements of data from which one call is long enough to be a task; empirical.
    min_single_chunk_task_size: int = 100_000


CONFIG = BatchConfig()

# Without this, a GPU accumulates the gradient of an indexed variable in a nondeterministic order.
DETERMINISTIC_XLA_OPTIONS = {"xla_gpu_deterministic_ops": True}
# On the CPU, XLA also sends reductions to its YNNPACK library by default. For a short axis, as of a mixture's
# components, that doubles the time of the whole density.
DOT_ONLY_XLA_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
UNOPTIMIZED_XLA_OPTIONS = {"xla_backend_optimization_level": 0}

type PointFunction = Callable[[dict[str, Any], Any], Sequence[Any]]


class JaxBatches:
    """A compiled `jax.vmap` of `function`, in float64 regardless of JAX's global setting.

    Args:
        function: Maps one point's unconstrained values by name, and `data`, to a sequence of outputs.
        layout: The layout of the points.
        with_gradient: If True, the first output must be a scalar. Its gradient with respect to the continuous
            coordinates is inserted as the second output.
        data: A pytree of arrays. It is an argument of the compiled function, not a constant.
        optimize: Whether XLA optimises the code. For random sampling that takes seconds, so pass False if the
            function is rarely called.
        wide_chunks: Whether to compile a second version for large batches, at the first of them. It suits a
            function that multiplies by a large matrix, and whose intermediate arrays are small.
    """

    def __init__(
        self,
        function: PointFunction,
        layout: Layout,
        with_gradient: bool,
        data: Any = (),
        optimize: bool = True,
        wide_chunks: bool = False,
    ) -> None:
        evaluate_point = partial(_call_with_named_values, function, layout)
        evaluate_outputs = _add_gradient_output(evaluate_point) if with_gradient else evaluate_point

        def evaluate_chunk(points: Any, data: Any) -> Any:
            continuous = points[:, : layout.continuous_size].T
            discrete = points[:, layout.continuous_size :].astype(int).T
            return jax.vmap(evaluate_outputs, (1, 1, None))(continuous, discrete, data)

        self._device, self._wide_size = jax.devices()[0], CONFIG.wide_chunk_size if wide_chunks else 0
        self._min_wide_count = CONFIG.wide_chunk_size // 2
        if self._device.platform != "cpu":
            self._select_placement(evaluate_chunk, layout, data)
        device = self._device
        with jax.enable_x64(True):
            self._data = jax.device_put(data, device)
            data_types = jax.tree.map(jax.typeof, self._data)

        @cache
        def compile_chunk(chunk_size: int) -> Any:
            with jax.enable_x64(True), jax.default_device(device):
                return (
                    jax.jit(evaluate_chunk)
                    .lower(jax.ShapeDtypeStruct((chunk_size, layout.size), jnp.float64), data_types)
                    .compile(select_xla_options() | ({} if optimize else UNOPTIMIZED_XLA_OPTIONS))
                )

        self._compile_chunk = compile_chunk
        self._output_types = compile_chunk(CONFIG.chunk_size).out_info
        is_large = (
            sum(array.size for array in jax.tree.leaves(self._data)) >= CONFIG.min_single_chunk_task_size
        )
        self._task_size = CONFIG.chunk_size * (1 if is_large else CONFIG.chunks_per_task)

    def _select_placement(self, evaluate_chunk: Callable[..., Any], layout: Layout, data: Any) -> None:
        """Keep the accelerator, with chunks as wide as its memory allows, or else move to the CPU."""
        with jax.enable_x64(True):
            cost = measure_graph(jax.make_jaxpr(evaluate_chunk)(np.zeros((1, layout.size)), data).jaxpr)
        if prefers_accelerator(cost, CONFIG.chunk_size):
            self._wide_size = select_chunk_size(cost, self._device.memory_stats()["bytes_limit"])
            self._min_wide_count = max(self._wide_size // CONFIG.max_accelerator_padding, CONFIG.chunk_size)
        else:
            self._device = jax.devices("cpu")[0]
        logger.debug(
            "Selected %s, with wide chunks of %d points, for %r", self._device, self._wide_size, cost
        )

    def with_data(self, data: Any) -> Self:
        """Return a copy bound to `data`, without recompiling. Its shapes and dtypes must be unchanged."""
        rebound = copy(self)
        with jax.enable_x64(True):
            rebound._data = jax.device_put(data, self._device)
        return rebound

    def __call__(self, points: Array) -> list[Array]:
        """Return every output, of shape (point_count, ...), at `points` of shape (point_count, size)."""
        if not len(points):
            return [np.empty((0, *output.shape[1:]), output.dtype) for output in self._output_types]
        # Concurrent calls would each hold a chunk's intermediate arrays in an accelerator's memory.
        map_tasks: Any = map_on_cores if self._device.platform == "cpu" else map
        task_outputs = list(map_tasks(lambda task: self._evaluate_padded(*task), self._plan_tasks(points)))
        if len(task_outputs) == 1:
            return task_outputs[0]
        return [np.concatenate(output) for output in zip(*task_outputs, strict=True)]

    def _plan_tasks(self, points: Array) -> list[tuple[Array, int]]:
        """Return the points of each task, and its chunk size. The division does not depend on the cores."""
        wide_size, tasks = self._wide_size, []
        if wide_size > CONFIG.chunk_size and len(points) > self._min_wide_count:
            self._compile_chunk(wide_size)  # before the threads start
            # A wide chunk that has over `_min_wide_count` points is faster than narrow ones are.
            wide_count = (len(points) + wide_size - self._min_wide_count - 1) // wide_size * wide_size
            tasks = [(points[rows], wide_size) for rows in split_into_slices(wide_count, wide_size)]
            points = points[wide_count:]
        return tasks + [
            (points[rows], CONFIG.chunk_size) for rows in split_into_slices(len(points), self._task_size)
        ]

    def _evaluate_padded(self, points: Array, chunk_size: int) -> list[Array]:
        padded = np.concatenate([points, points[:1].repeat(-len(points) % chunk_size, axis=0)])
        compiled = self._compile_chunk(chunk_size)
        with jax.enable_x64(True):
            chunk_outputs = [
                [np.asarray(output) for output in compiled(padded[rows], self._data)]
                for rows in split_into_slices(len(padded), chunk_size)
            ]
        return [np.concatenate(output)[: len(points)] for output in zip(*chunk_outputs, strict=True)]


@cache
def select_xla_options() -> dict[str, Any]:
    """Return the options of every compilation, without the experimental one if this XLA lacks it."""
    try:
        jax.jit(lambda: ()).lower().compile(DOT_ONLY_XLA_OPTIONS)
    except jax.errors.JaxRuntimeError:
        return DETERMINISTIC_XLA_OPTIONS
    return DETERMINISTIC_XLA_OPTIONS | DOT_ONLY_XLA_OPTIONS


def _call_with_named_values(
    function: PointFunction, layout: Layout, continuous: Any, discrete: Any, data: Any
) -> Sequence[Any]:
    """Call `function` at the point with these continuous and discrete coordinates."""
    values = {}
    for block in layout.blocks:
        source, offset = (discrete, layout.continuous_size) if block.is_discrete else (continuous, 0)
        indices = layout.slices[block.name]
        values[block.name] = source[indices.start - offset : indices.stop - offset].reshape(block.shape)
    return function(values, data)


def _add_gradient_output(function: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    """Insert, after the first output of `function`, its gradient with respect to the first argument."""

    def split_outputs(*arguments: Any) -> tuple[Any, Sequence[Any]]:
        value, *auxiliary_outputs = function(*arguments)
        return value, auxiliary_outputs

    def evaluate_with_gradient(*arguments: Any) -> Sequence[Any]:
        (value, auxiliary_outputs), gradient = jax.value_and_grad(split_outputs, has_aux=True)(*arguments)
        return value, gradient, *auxiliary_outputs

    return evaluate_with_gradient
