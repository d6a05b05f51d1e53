"""The log Jacobian determinant of some variables' transforms, which `point=` removes from the density."""

from collections.abc import Sequence

import pytensor.tensor as pt

from vbrefine.protocols import DifferentiableFunction
from vbrefine_pymc.analysis.log_joint import build_angle_windows
from vbrefine_pymc.backends.evaluator import GraphEvaluator
from vbrefine_pymc.context import ModelContext
from vbrefine_pymc.graph.extraction import as_tensor


def build_log_jacobian(context: ModelContext, names: Sequence[str]) -> DifferentiableFunction | None:
    """Return the sum over the free variables in `names`, or None if none of them has a transform."""
    model = context.model
    transformed = [model[name] for name in names if model.rvs_to_transforms[model[name]] is not None]
    if not transformed:
        return None

    def build_evaluator() -> GraphEvaluator:
        terms = [
            model.rvs_to_transforms[rv].log_jac_det(model.rvs_to_values[rv], *rv.owner.inputs)
            for rv in transformed
        ]
        terms += build_angle_windows(model, transformed)  # these too are not part of the user's density
        # An interval's bounds may be other random variables.
        total = model.replace_rvs_by_values([pt.add(0.0, *(as_tensor(term).sum() for term in terms))])
        return GraphEvaluator(context.extract_graph(total), context.layout, with_gradient=True)

    evaluator = context.graph_cache.get_or_build(("log_jacobian", *names), build_evaluator)
    return DifferentiableFunction(
        evaluator.bind("auto", 1).run
    )  # expecting one point, so that nothing is compiled
