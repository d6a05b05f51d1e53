"""Structural types that several layers share: batched log densities and invertible maps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from vbrefine.arrays import Array


class Differentiable(Protocol):
    """A log density with a gradient, evaluated on batches of points."""

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        """Evaluate `points`, of shape (point_count, dimension).

        Returns:
            The log densities, of shape (point_count,), and their gradients with respect to the continuous
            coordinates, of shape (point_count, continuous_size).
        """


class DifferentiableFunction(NamedTuple):
    """A `Differentiable` from a function of a batch that returns its values and its gradients."""

    function: Callable[[Array], Sequence[Array]]

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        values, gradients = self.function(points)
        return values, gradients


class Objective(Differentiable, Protocol):
    """A `Differentiable` that can also skip the gradient."""

    def density(self, points: Array) -> Array:
        """Return the log densities, of shape (point_count,), without computing gradients."""


# Maps the gradient of a function f at a layer's outputs to that of f + log |det Jacobian| at its inputs.
type Pullback = Callable[[Array], Array]


class Layer(Protocol):
    """A bijection that acts on each row of an array of shape (point_count, dimension).

    Both methods return log |det Jacobian| of the *forward* map: a scalar, or of shape (point_count,).
    """

    def forward(self, inputs: Array) -> tuple[Array, Any, Pullback]:
        """Return `(outputs, log_determinant, pullback)`."""

    def inverse(self, outputs: Array) -> tuple[Array, Any]:
        """Return `(inputs, log_determinant)`."""
