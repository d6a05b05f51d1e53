"""The flow family: a Gaussian fit, and an autoregressive normalising flow that corrects its shape."""

from dataclasses import dataclass
from importlib import import_module
from numbers import Integral
from typing import ClassVar

from vbrefine.arrays import Rng
from vbrefine.families.gaussian import select_gaussian_family
from vbrefine.families.transport import TransportFamily
from vbrefine.optimize.trace import OptimizationResult, OptimizationTrace
from vbrefine.protocols import Differentiable
from vbrefine.target.base import LONG_RUN_EVALUATIONS, Target
from vbrefine.transforms.gaussian import Gaussian
from vbrefine.transforms.transport import Transport
from vbrefine.validation import require_positive


@dataclass(frozen=True)
class Flow(TransportFamily):
    """An autoregressive flow, started from the Gaussian fit. It needs the extra `vbrefine[flow]`.

    Args:
        width: Hidden units in each of the flow's networks.
        steps: Training steps, of 32 gradient evaluations each.
    """

    name: ClassVar[str] = "flow"
    is_expensive: ClassVar[bool] = True
    expected_evaluation_count: ClassVar[int] = LONG_RUN_EVALUATIONS
    width: int = 32
    steps: int = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(Integral, width=self.width, steps=self.steps)

    def validate_target(self, target: Target) -> None:
        super().validate_target(target)
        import_module("vbrefine.transforms.autoregressive_flow")  # raises ModelError if the extra is missing

    def fit_transport(
        self, density: Differentiable, target: Target, initial: Gaussian, rng: Rng, trace: OptimizationTrace
    ) -> OptimizationResult[Transport]:
        from vbrefine.vi.flow import fit_flow  # needs the optional extra

        dimension = len(initial.shift)
        gaussian_fit = select_gaussian_family(dimension).fit_transport(density, target, initial, rng, trace)
        flow_fit = fit_flow(density, gaussian_fit.value, dimension, self.width, self.steps, rng, trace)
        return gaussian_fit if flow_fit is None else flow_fit
