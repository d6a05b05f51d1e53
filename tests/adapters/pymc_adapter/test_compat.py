"""One test for each internal of PyMC and PyTensor that the adapter relies on."""

import subprocess
import sys

import numpy as np
import pymc as pm
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from pymc.model.fgraph import fgraph_from_model, model_from_fgraph
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import FunctionGraph
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.xtensor import as_xtensor

from vbrefine_pymc import compat
from vbrefine_pymc.graph.interpreter import interpret_graph


def find_scan_node(outputs):
    return next(x.owner for x in ancestors(outputs) if x.owner and isinstance(x.owner.op, Scan))


def test_traced_ode_system_gives_derivatives():
    op = pm.ode.DifferentialEquation(lambda y, t, p: t - p[0] * y, [1.0], n_states=1, n_theta=1)
    inputs, derivatives = compat.get_traced_ode_system(op)
    values = dict(zip(inputs, map(np.array, ([2.0], 7.0, [0.0, 3.0])), strict=True))
    np.testing.assert_allclose(interpret_graph([derivatives], values)[0], [1])


def test_native_function_returns_sequence_of_outputs():
    x = pt.dvector()
    np.testing.assert_array_equal(compat.compile_native_function([x], [-x])(np.ones(2)), [[-1, -1]])


def test_op_parameters_include_those_outside_props():
    total = as_xtensor(pt.dmatrix(), dims=("row", "column")).sum("row")
    assert compat.get_op_parameters(total.owner.op) == [ps.add, ("row",)]
    assert compat.get_op_parameters(pt.dmatrix().cumsum(1).owner.op) == [1, "add"]


def test_replacing_op_property_keeps_others():
    op = compat.replace_op_properties(SolveTriangular(lower=True, b_ndim=1), b_ndim=2)
    assert op == SolveTriangular(lower=True, b_ndim=2) != SolveTriangular(lower=False, b_ndim=2)


def test_hurdle_op_is_recognized():
    assert compat.is_hurdle_op(pm.HurdleGamma.dist(0.5, 1.0, 1.0).owner.op)
    assert not compat.is_hurdle_op(pm.Gamma.dist(1.0, 1.0).owner.op)


def test_lkj_cholesky_cov_op_is_recognized():
    packed = pm.LKJCholeskyCov.dist(n=2, eta=1.0, sd_dist=pm.Exponential.dist(1.0), compute_corr=False)
    assert compat.is_lkj_cholesky_cov_op(packed.owner.op)
    assert not compat.is_lkj_cholesky_cov_op(pm.Normal.dist().owner.op)


def test_default_transform_depends_on_support():
    assert compat.get_default_transform(pm.Exponential.dist(1.0)).name == "log"
    assert compat.get_default_transform(pm.Normal.dist()) is None


def test_distribution_name_is_printed_name():
    assert compat.get_distribution_name(pm.HalfNormal.dist()) == "HalfNormal"


def test_dispatched_logp_matches_closed_form():
    logp = compat.build_dispatched_logp(pm.Normal.dist(1.0, 2.0), pt.constant(np.float64(3)))
    assert interpret_graph([logp], {})[0] == pytest.approx(-0.5 - np.log(8 * np.pi) / 2)


def test_logp_is_inlined_only_without_explicit_logp():
    def build_distribution(size):
        return pt.exp(pm.Normal.dist(size=size))

    derived = pm.CustomDist.dist(dist=build_distribution)
    explicit = pm.CustomDist.dist(dist=build_distribution, logp=lambda value: -value)
    assert compat.has_inlined_logp(derived.owner.op)
    assert not compat.has_inlined_logp(explicit.owner.op)
    assert not compat.has_inlined_logp(pm.Normal.dist().owner.op)


def test_zerosum_axes_are_read_from_transform():
    assert compat.get_zerosum_axes(pm.distributions.transforms.ZeroSumTransform((-2, -1))) == (-2, -1)
    assert compat.get_zerosum_axes(pm.distributions.transforms.log) is None


def test_copy_without_initial_values_converts_to_fgraph():
    with pm.Model() as model:
        x = pm.Normal("x", initval=1.0)
    with pytest.raises(NotImplementedError, match="initial_values"):
        fgraph_from_model(model)
    graph, _ = fgraph_from_model(compat.copy_model_without_initial_values(model))
    assert [variable.name for variable in model_from_fgraph(graph).free_RVs] == ["x"]
    assert model.rvs_to_initial_values[x] == 1.0


def test_coords_are_copied_to_new_fgraph():
    with pm.Model(coords={"city": ["a", "b"]}) as model:
        pm.Normal("x", dims="city")
    source, _ = fgraph_from_model(model)
    destination = FunctionGraph(outputs=source.outputs, clone=False)
    compat.copy_model_coords(source, destination)
    rebuilt = model_from_fgraph(destination, mutate_fgraph=True)
    assert rebuilt.coords == {"city": ("a", "b")}
    assert rebuilt.dim_lengths["city"].get_value() == 2


def test_numpy_declaration_names_function_and_declaring_class():
    class DerivedExp(ps.Exp):
        pass

    assert compat.find_numpy_declaration(DerivedExp) == (ps.Exp, "numpy.exp", 1)
    assert compat.find_numpy_declaration(ps.Erf) == (ps.Erf, "scipy.special.erf", 1)
    assert compat.find_numpy_declaration(ps.Second) is None


def test_gradient_hook_precedes_sum_over_broadcast_axes():
    class SquaredGradient(compat.ElemwiseWithGradientHook):
        def transform_gradient_terms(self, terms, inputs, cotangents):
            return [term**2 for term in terms]

    x = pt.dscalar()
    gradient = pytensor.grad(SquaredGradient(ps.mul)(x, np.array([2.0, 3.0])).sum(), x)
    assert interpret_graph([gradient], {x: np.array(1.0)})[0] == 2**2 + 3**2


def test_inner_graph_is_replaced_without_changing_original():
    x = pt.dscalar()
    op = OpFromGraph([x], [2 * x])
    assert compat.can_replace_inner_graph(op)
    assert not compat.can_replace_inner_graph(pt.add)
    inputs, (output,) = compat.copy_inner_graph(op)
    new_op = compat.replace_inner_graph(op, inputs, [output + 1])
    assert interpret_graph([op(x), new_op(x)], {x: np.array(3.0)}) == [6, 7]


def test_replaced_scan_has_output_dtype_of_new_inner_graph():
    node = find_scan_node([pytensor.scan(lambda x: x * x, [pt.fvector()], return_updates=False)])
    inputs, (output,) = compat.copy_inner_graph(node.op)
    new_op = compat.replace_inner_graph(node.op, inputs, [output.astype("float64")])
    assert (node.outputs[0].dtype, new_op(*node.inputs).dtype) == ("float32", "float64")


def test_scan_collects_extra_output_and_keeps_others():
    x, factor = pt.dvector(), pt.dscalar()
    outputs = pytensor.scan(
        lambda value, total, factor: (total + value, factor * value),
        sequences=[x],
        outputs_info=[pt.zeros((), "float64"), None],
        non_sequences=[factor],
        return_updates=False,
    )
    node = find_scan_node(outputs)
    inner_inputs, inner_outputs = compat.copy_inner_graph(node.op)
    new_outputs, extra = compat.apply_scan_with_extra_output(
        node.op, node.inputs, inner_inputs, inner_outputs, -inner_inputs[0]
    )
    values = interpret_graph([*new_outputs, extra], {x: np.array([1.0, 2.0, 3.0]), factor: np.array(10.0)})
    assert [value.tolist() for value in values] == [[0, 1, 3, 6], [10, 20, 30], [-1, -2, -3]]


def test_jax_dispatch_import_has_no_side_effect():
    script = """
import jax
from vbrefine_pymc.compat import import_jax_dispatch

jax.config.update("jax_enable_x64", False)
with import_jax_dispatch() as first:
    assert callable(first.jax_funcify)
with import_jax_dispatch() as second:
    assert second is first
assert not jax.config.jax_enable_x64

import pytensor.link.jax.dispatch

assert jax.config.jax_enable_x64, "the plain import no longer has the side effect"
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_view_without_transforms_reads_constrained_values():
    with pm.Model() as model:
        pm.Exponential("rate", 2, initval=0.3)
    value = model.value_vars[0]
    assert compat.view_without_transforms(model, ["rate"]).logp().eval({value: 1.5}) == pytest.approx(
        np.log(2) - 3
    )
    assert model.logp().eval({value: 0.0}) == pytest.approx(np.log(2) - 2)


def test_registry_copy_shares_variables_and_leaves_original_unchanged():
    with pm.Model() as model:
        x = pm.Normal("x", initval=1.0)
    with compat.copy_model_registry(model) as copy:
        pm.Potential("penalty", -pm.Data("weight", 2.0) * x)
    assert copy["x"] is x
    assert (list(model.named_vars), model.potentials, model.data_vars) == (["x"], [], [])
    (difference,) = interpret_graph([copy.logp() - model.logp()], {model.rvs_to_values[x]: np.array(3.0)})
    assert difference == pytest.approx(-6)
