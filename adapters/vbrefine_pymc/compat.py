"""Every use of PyMC's and PyTensor's internals: private names, undocumented attributes, import side effects.

This is the adapter's bottom layer. Each entry has a test in `test_compat.py`, so a library release that
changes an internal fails there, and is repaired here.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, replace
from importlib import import_module
from types import ModuleType
from typing import Any

import pytensor
from pymc.distributions.mixture import _HurdleRV
from pymc.distributions.multivariate import _LKJCholeskyCovRV
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _logprob
from pytensor.graph import Apply, FunctionGraph, Variable
from pytensor.scan.op import Scan, ScanInfo
from pytensor.tensor.elemwise import Elemwise
from pytensor.xtensor.reduction import XReduce

_JAX_DISPATCH = "pytensor.link.jax.dispatch"
_hidden_dispatch_modules: dict[str, ModuleType] = {}


def is_hurdle_op(op: Any) -> bool:
    """Return whether `op` is that of a hurdle distribution, such as `pm.HurdleGamma`."""
    return isinstance(op, _HurdleRV)


def is_lkj_cholesky_cov_op(op: Any) -> bool:
    return isinstance(op, _LKJCholeskyCovRV)


def get_default_transform(distribution: Variable) -> Any:
    """Return the transform that PyMC would give a free variable with this distribution, or None."""
    return _default_transform(distribution.owner.op, distribution)


def get_distribution_name(distribution: Variable) -> str:
    """Return the name under which PyMC prints the distribution, such as "Normal"."""
    return distribution.owner.op._print_name[0]


def build_dispatched_logp(distribution: Variable, value: Variable) -> Variable:
    """Call the log density registered for the distribution's op, without the rewrites of `pm.logp`."""
    return _logprob(distribution.owner.op, (value,), *distribution.owner.inputs)


def has_inlined_logp(op: Any) -> bool:
    """Return whether PyMC derives the log density of `op` from its inner graph."""
    return bool(getattr(op, "inline_logprob", False))


def get_zerosum_axes(transform: Any) -> tuple[int, ...] | None:
    """Return the constrained axes of a `ZeroSumTransform`, or None for any other transform."""
    return getattr(transform, "zerosum_axes", None)


def copy_model_without_initial_values(model: Any) -> Any:
    """Return a shallow copy that `fgraph_from_model` accepts.

    It rejects a model that has initial values, and `copy.copy(model)` calls it.
    """
    return _copy_model(model, rvs_to_initial_values=dict.fromkeys(model.rvs_to_initial_values))


def copy_model_coords(source: FunctionGraph, destination: FunctionGraph) -> None:
    """Copy the coordinates and lengths that `fgraph_from_model` attaches and `model_from_fgraph` reads."""
    destination._coords, destination._dim_lengths = source._coords, source._dim_lengths


def find_numpy_declaration(op_type: type) -> tuple[type, str, int] | None:
    """Return the single-output NumPy or SciPy function that a scalar op class names in `nfunc_spec`.

    Returns:
        The class that declares it, the function's import path, and its input count. None if there is none.
    """
    declaring_type = next((base for base in op_type.__mro__ if "nfunc_spec" in vars(base)), None)
    if declaring_type is None or not (spec := vars(declaring_type)["nfunc_spec"]):
        return None
    path, input_count, output_count = spec
    if output_count != 1:
        return None
    return declaring_type, path if "." in path else f"numpy.{path}", input_count


def get_traced_ode_system(op: Any) -> tuple[list[Variable], Variable]:
    """Return the right-hand side that a `DifferentialEquation` traced when it was created, as rewritten.

    Returns:
        The inputs, which are the states, the time, and the initial states followed by the parameters; and the
        derivatives of the states.
    """
    graph = op._augmented_func.maker.fgraph
    return graph.inputs[:3], graph.outputs[0]


def compile_native_function(inputs: list[Variable], outputs: list[Variable]) -> Callable[..., Any]:
    """Return the Numba function of a graph, without the wrapper that validates and converts its arguments."""
    return pytensor.function(inputs, outputs, mode="NUMBA", on_unused_input="ignore").vm.jit_fn


class ElemwiseWithGradientHook(Elemwise):
    """An Elemwise whose subclasses can change the gradient terms before broadcast axes are summed."""

    def transform_gradient_terms(
        self, terms: list[Variable], inputs: list[Variable], cotangents: list[Variable]
    ) -> list[Variable]:
        """Return the replacements of `terms`. There is one term per input, in the output's shape."""
        return terms

    def _bgrad(self, inputs: list[Variable], outputs: list[Variable], ograds: list[Variable]) -> list[Any]:
        return self.transform_gradient_terms(super()._bgrad(inputs, outputs, ograds), inputs, ograds)


def get_op_parameters(op: Any) -> list[Any]:
    """Return what distinguishes `op` from others of its class, besides an inner graph.

    Most ops list that in `__props__`. A Scan and a reduction of `pymc.dims` have none.
    """
    if isinstance(op, Scan):
        return list(astuple(op.info))
    names = op.__slots__ if isinstance(op, XReduce) else getattr(op, "__props__", None)
    return [getattr(op, name) for name in names or ()]


def replace_op_properties(op: Any, **properties: Any) -> Any:
    """Return an op of the same class, in which some of the `__props__` have other values."""
    return type(op)(**op._props_dict() | properties)


def can_replace_inner_graph(op: Any) -> bool:
    return hasattr(op, "clone_with_inner_graph")


def copy_inner_graph(op: Any) -> tuple[list[Variable], list[Variable]]:
    """Return the inputs and outputs of a mutable copy of the inner graph of a Scan or an OpFromGraph."""
    graph = op.fgraph.unfreeze()
    return list(graph.inputs), list(graph.outputs)


def replace_inner_graph(op: Any, inputs: list[Variable], outputs: list[Variable]) -> Any:
    """Return a copy of a Scan or an OpFromGraph with another inner graph, whose dtypes may differ."""
    if isinstance(op, Scan):  # its `clone_with_inner_graph` would keep the old output types
        return _rebuild_scan(op, inputs, outputs, op.info)
    return op.clone_with_inner_graph(FunctionGraph(inputs, outputs, clone=False))


def apply_scan_with_extra_output(
    op: Scan,
    inputs: list[Variable],
    inner_inputs: list[Variable],
    inner_outputs: list[Variable],
    extra_output: Variable,
) -> tuple[list[Variable], Variable]:
    """Apply `op` to `inputs` with another inner graph, and also collect `extra_output` at each step.

    It becomes the last nit-sot output, that is, one that no later step reads.

    Returns:
        The outputs that correspond to those of `op`, and `extra_output` stacked along a leading step axis.
    """
    info, inner_outputs = op.info, list(inner_outputs)
    inner_outputs.insert(info.n_mit_mot_outs + info.n_mit_sot + info.n_sit_sot + info.n_nit_sot, extra_output)
    new_op = _rebuild_scan(op, inner_inputs, inner_outputs, replace(info, n_nit_sot=info.n_nit_sot + 1))
    # A nit-sot output's outer input is its length, and the first outer input is the step count.
    input_index = op.nit_sot_arg_offset + info.n_nit_sot
    node: Apply = new_op.make_node(*inputs[:input_index], inputs[0], *inputs[input_index:])
    outputs = list(node.outputs)
    stacked = outputs.pop(op.n_tap_outs + info.n_nit_sot)
    return outputs, stacked


def _rebuild_scan(op: Scan, inputs: list[Variable], outputs: list[Variable], info: ScanInfo) -> Scan:
    return Scan(inputs, outputs, info, mode=op.mode, truncate_gradient=op.truncate_gradient, name=op.name)


@contextmanager
def import_jax_dispatch() -> Iterator[ModuleType]:
    """Yield PyTensor's JAX dispatch module, and undo the side effect of importing it.

    The import sets `jax_enable_x64` for the whole process. Restoring only that flag would leave the JAX
    samplers of `pm.sample` in float32, because they rely on the import. So this copy of the module is hidden
    from `sys.modules` on exit, and their import runs it again.
    """
    import jax

    if _JAX_DISPATCH in sys.modules:
        yield sys.modules[_JAX_DISPATCH]
        return
    was_x64_enabled = jax.enable_x64.get_global()  # `jax.config` would give an enclosing context's value
    sys.modules.update(_hidden_dispatch_modules)
    try:
        yield import_module(_JAX_DISPATCH)
    finally:
        jax.config.update("jax_enable_x64", was_x64_enabled)
        _hidden_dispatch_modules.update(
            {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith(_JAX_DISPATCH)}
        )
        vars(sys.modules["pytensor.link.jax"]).pop("dispatch", None)


def view_without_transforms(model: Any, names: Sequence[str]) -> Any:
    """Return a view of `model` in which the value variables of `names` hold constrained values.

    PyMC's `remove_value_transforms` copies the data, and rejects a model that has initial values.
    """
    transforms = {**model.rvs_to_transforms, **{model[name]: None for name in names}}
    return _copy_model(model, rvs_to_transforms=transforms)


def copy_model_registry(model: Any) -> Any:
    """Return a model that shares the variables of `model`, and can register others without changing it.

    `Model.copy` clones the graphs, and rejects a model with initial values.
    """
    registries = {
        name: type(value)(value) for name, value in vars(model).items() if isinstance(value, list | dict)
    }
    return _copy_model(model, **registries, _parent=None)


def _copy_model(model: Any, /, **attributes: Any) -> Any:
    """Return a shallow copy of `model` in which `attributes` are replaced."""
    copy = object.__new__(type(model))
    vars(copy).update(vars(model), **attributes)
    return copy
