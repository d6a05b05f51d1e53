"""Maps draws of the free variables back to flat unconstrained points, in one batch."""

from collections.abc import Mapping

import numpy as np

from vbrefine.arrays import Array, apply_in_chunks
from vbrefine.target.layout import Block, Layout
from vbrefine_pymc.backends.evaluator import GraphEvaluator
from vbrefine_pymc.context import ModelContext
from vbrefine_pymc.graph.extraction import extract_graph


def unconstrain_values(context: ModelContext, values: Mapping[str, Array]) -> Array:
    """Invert `context.constrain_points`. `values` has every free variable, draws first."""
    model, blocks = context.model, context.layout.blocks
    transformed = [rv for rv in model.free_RVs if model.rvs_to_transforms[rv] is not None]
    if transformed:
        # A transform's bounds may depend on any other variable.
        layout = Layout(Block(block.name, values[block.name].shape[1:], block.bounds) for block in blocks)

        def build_evaluator() -> GraphEvaluator:
            outputs = [model.rvs_to_transforms[rv].forward(rv, *rv.owner.inputs) for rv in transformed]
            shapes = {model[block.name]: block.shape for block in layout.blocks}
            return GraphEvaluator(extract_graph(outputs, shapes, False, context.static_lengths), layout)

        evaluator = context.graph_cache.get_or_build("unconstrain", build_evaluator)
        constrained = _join_values(layout, values)
        results = apply_in_chunks(evaluator.bind("auto", len(constrained)).run, constrained)
        values = {**values, **{rv.name: result for rv, result in zip(transformed, results, strict=True)}}
    return _join_values(context.layout, values)


def _join_values(layout: Layout, values: Mapping[str, Array]) -> Array:
    columns = [values[block.name].reshape(len(values[block.name]), block.size) for block in layout.blocks]
    return np.hstack(columns, dtype=float)
