"""Binds the structure of a latent Gaussian model to the model's current data."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from vbrefine.arrays import Array
from vbrefine.target.latent_structure import LatentStructure, Relaxation
from vbrefine.target.layout import Block, Layout
from vbrefine_pymc.analysis.latent.affine import AffineTracer
from vbrefine_pymc.analysis.latent.coupling import has_coupled_latents, has_nonlinear_coupling
from vbrefine_pymc.analysis.latent.curvature import find_curvature_pattern
from vbrefine_pymc.analysis.latent.partition import Partition, partition_graph
from vbrefine_pymc.backends.evaluator import BatchFunction, GraphEvaluator
from vbrefine_pymc.capabilities.relaxation import RelaxedModel, RelaxedTarget
from vbrefine_pymc.context import ModelContext
from vbrefine_pymc.graph.extraction import Graph
from vbrefine_pymc.graph.gradients import build_gradients
from vbrefine_pymc.graph.interpreter import interpret_graph
from vbrefine_pymc.graph.rewriting import rebuild_graph
from vbrefine_pymc.graph_target import LogJointProvider

logger = logging.getLogger(__name__)

# Of the perturbation of the initial point, at which a correlation or a coefficient may be exactly zero.
PERTURBATION_SCALE = 0.1
EXPECTED_EVALUATION_COUNT = 500  # below the cost of a compilation, unless the graph is very large


def get_latent_structure(context: ModelContext) -> LatentStructure | None:
    def build_structure() -> LatentStructure | None:
        if context.layout.discrete_size:
            return None
        try:
            with np.errstate(all="ignore"):
                return _bind_structure(context)
        # The last three are those of an op that fails at the perturbed point.
        except (NotImplementedError, AssertionError, IndexError, ValueError) as error:
            logger.debug("The model has no latent Gaussian structure: %r", error)
            return None

    return context.data_cache.get_or_build("latent_structure", build_structure)


def may_have_latent_field(context: ModelContext) -> bool:
    try:
        return not context.layout.discrete_size and has_coupled_latents(
            _get_partition(_select_coordinates(context))
        )
    except NotImplementedError as error:
        logger.debug("The model has no latent Gaussian structure: %r", error)
        return False


def _select_coordinates(context: ModelContext) -> ModelContext | RelaxedModel:
    """Return the relaxed model if its bounded fields are coupled linearly only once they are constrained."""

    def select_model() -> ModelContext | RelaxedModel:
        if has_nonlinear_coupling(_get_partition(context)):
            with suppress(NotImplementedError):
                partition = _get_partition(relaxed := RelaxedModel(context))
                if has_coupled_latents(partition) and not has_nonlinear_coupling(partition):
                    logger.debug("The bounded latents are approximated in constrained space")
                    return relaxed
        return context

    return context.data_cache.get_or_build("latent_coordinates", select_model)


def _get_partition(model: LogJointProvider) -> Partition:
    return model.graph_cache.get_or_build("partition", lambda: partition_graph(model.extract_log_joint()))


def _bind_structure(context: ModelContext) -> LatentStructure:
    model, layout = _select_coordinates(context), context.layout
    graph, partition = model.extract_log_joint(), _get_partition(model)
    if not partition.hyperparameters:
        raise NotImplementedError("there is no hyperparameter")
    point = context.initial_point + PERTURBATION_SCALE * np.random.default_rng(0).standard_normal(layout.size)
    relaxation = Relaxation(RelaxedTarget(model), model.bounds) if isinstance(model, RelaxedModel) else None
    if relaxation is not None:
        (point,), _ = relaxation.bounds.inverse(point[None])
    values = graph.get_data_by_input() | dict(zip(graph.inputs, layout.split(point).values(), strict=True))
    interpret_graph([partition.output], values)
    curvature_pattern, tracer = find_curvature_pattern(partition, values), AffineTracer(partition, values)
    matrices = tracer.build_matrices()
    indices = {
        x: layout.get_indices(block.name) for x, block in zip(graph.inputs, layout.blocks, strict=True)
    }
    hyper_indices, latent_indices = (
        np.hstack([np.zeros(0, int), *(indices[variable] for variable in variables)])
        for variables in (partition.hyperparameters, partition.latents)
    )
    program, tensors = tracer.algebra.get_program(), list(tracer.algebra.tensor_slices)
    get_tensor_function = cache(lambda: _bind_function(graph, partition, partition.hyperparameters, tensors))

    def compute_coefficients(hyperparameters: Array) -> Array:
        return program.run(get_tensor_function()(hyperparameters) if tensors else [], len(hyperparameters))

    compute_scores = _make_score_function(
        graph, partition, [np.shape(values[x]) for x in partition.predictors]
    )
    return LatentStructure(
        hyper_indices,
        latent_indices,
        *matrices,
        curvature_pattern,
        compute_coefficients,
        compute_scores,
        relaxation,
    )


def _make_score_function(
    graph: Graph, partition: Partition, shapes: list[tuple[int, ...]]
) -> Callable[[Array, Array], Array]:
    @cache
    def get_function() -> BatchFunction:
        inputs = [pt.tensor(shape=shape, dtype="float64") for shape in shapes]
        # A length that is not static must stay so, or a length of one would broadcast in the gradient.
        replacements = {
            old: old.type.filter_variable(new.astype(old.dtype))
            for old, new in zip(partition.predictors, inputs, strict=True)
        }
        (output,) = rebuild_graph([partition.output], replacements)
        return _bind_function(
            graph, partition, [*partition.hyperparameters, *inputs], build_gradients(output, inputs)
        )

    def compute_scores(hyperparameters: Array, predictors: Array) -> Array:
        gradients = get_function()(np.hstack([hyperparameters, predictors]))
        return np.hstack([gradient.reshape(len(predictors), -1) for gradient in gradients])

    return compute_scores


def _bind_function(
    graph: Graph, partition: Partition, inputs: Sequence[Variable], outputs: Sequence[Variable]
) -> BatchFunction:
    """Return a function of the concatenated `inputs`. The outputs may read the latents' shapes."""
    zeros: dict[Variable, Any] = {x: pt.as_tensor(np.zeros(x.type.shape)) for x in partition.latents}
    layout = Layout(Block(str(index), variable.type.shape) for index, variable in enumerate(inputs))
    evaluator = GraphEvaluator(Graph(inputs, graph.data, rebuild_graph(outputs, zeros)), layout)
    return evaluator.bind("auto", EXPECTED_EVALUATION_COUNT).run
