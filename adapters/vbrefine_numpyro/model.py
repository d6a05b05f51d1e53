"""`NumPyroModel`, a model function bound to its arguments, and the context in which it is traced."""

import threading
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from inspect import BoundArguments, Parameter, Signature, signature
from typing import Any

import jax
import numpy as np
import numpyro

from vbrefine.arrays import Array
from vbrefine.errors import ModelError
from vbrefine.validation import format_unknown_name

# NumPyro has one effect-handler stack per process, so only one thread may run a model at a time.
_HANDLER_STACK_LOCK = threading.RLock()
_VARIADIC_KINDS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class NumPyroModel:
    """A NumPyro model function, with the arguments that `MCMC.run` takes after its key."""

    def __init__(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        self._function = function
        self._bound_arguments = get_signature(function).bind(*args, **kwargs)
        self._tree_definition: Any
        self._leaves, self._tree_definition = jax.tree.flatten(dict(self._bound_arguments.arguments))

    def get_arrays(self) -> list[Array]:
        """Return the numeric arrays among the arguments, in pytree order, with floats cast to float64."""
        arrays = (np.asarray(leaf) for leaf in self._leaves if _is_numeric_array(leaf))
        return [array.astype(float) if array.dtype.kind == "f" else array for array in arrays]

    def bind_arrays(self, arrays: Sequence[Any]) -> Callable[[], object]:
        """Return the model as a function of no arguments, with `arrays` replacing those of `get_arrays`."""
        replacements = iter(arrays)
        leaves = [next(replacements) if _is_numeric_array(leaf) else leaf for leaf in self._leaves]
        bound = self._bind_by_name(jax.tree.unflatten(self._tree_definition, leaves))
        return partial(self._function, *bound.args, **bound.kwargs)

    def replace(self, arguments: Mapping[str, Any]) -> NumPyroModel:
        """Return a copy in which the named `arguments` have new values."""
        parameters = self._bound_arguments.signature.parameters.values()
        names = [parameter.name for parameter in parameters if parameter.kind not in _VARIADIC_KINDS]
        for name in arguments.keys() - names:
            raise ModelError(format_unknown_name("argument", name, names))
        current_arguments = self._bound_arguments.arguments
        # A list or a pandas Series may replace an array.
        new_arguments = {
            name: np.asarray(value) if _is_numeric_array(current_arguments.get(name)) else value
            for name, value in arguments.items()
        }
        bound = self._bind_by_name({**current_arguments, **new_arguments})
        return NumPyroModel(self._function, *bound.args, **bound.kwargs)

    def differs_only_in_values(self, other: NumPyroModel) -> bool:
        """Return whether only array contents differ, so that code compiled for `other` can be reused."""
        return self._tree_definition == other._tree_definition and all(
            map(_is_compatible_leaf, self._leaves, other._leaves, strict=True)
        )

    def _bind_by_name(self, arguments: dict[str, Any]) -> BoundArguments:
        """Unlike `Signature.bind`, this accepts positional-only and variadic parameters by name."""
        bound = self._bound_arguments.signature.bind_partial()
        bound.arguments.update(arguments)
        return bound


def get_signature(function: Callable[..., object]) -> Signature:
    """Return the signature with unevaluated annotations, which may use names imported only for typing."""
    return signature(function, annotation_format=Format.STRING)


@contextmanager
def enter_tracing_context() -> Iterator[None]:
    """Lock the handler stack, and enable float64 and validation, which gives -inf outside a support."""
    with _HANDLER_STACK_LOCK, jax.enable_x64(True), numpyro.validation_enabled():
        yield


def _is_numeric_array(leaf: object) -> bool:
    return (type(leaf) is np.ndarray or isinstance(leaf, jax.Array)) and leaf.dtype.kind in "biuf"


def _is_compatible_leaf(first: Any, second: Any) -> bool:
    """Arrays must agree in shape and dtype. Any other leaf is a compile-time constant, and must be equal."""
    if _is_numeric_array(first) and _is_numeric_array(second):
        return (first.shape, first.dtype) == (second.shape, second.dtype)
    return first is second or (type(first) is type(second) and np.isscalar(first) and first == second)
