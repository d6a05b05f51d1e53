"""The optional methods of a target, as one protocol per capability.

A target has a capability if it defines the protocol's members. Where inference can proceed without one, a
function here supplies the default. Where an option requires one, `require_capability` raises an error that
names the option. Throughout, `points` has shape (point_count, layout.size).
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, get_protocol_members, runtime_checkable

import numpy as np

from vbrefine.arrays import Array, Rng
from vbrefine.errors import ModelError
from vbrefine.protocols import Differentiable
from vbrefine.target.base import Labels, Target
from vbrefine.target.hierarchy import Site
from vbrefine.target.latent_structure import LatentStructure
from vbrefine.target.layout import Block
from vbrefine.target.rows import Batches, Rows
from vbrefine.target.separation import Separable
from vbrefine.target.simulation import Simulations

MIN_EXPENSIVE_NANOSECONDS = 5e5  # for each point; empirical


@runtime_checkable
class SupportsUncompiledDensity(Protocol):
    def density_once(self, points: Array) -> Array:
        """Return the log density without compiling, for a caller that needs only a few points."""


@runtime_checkable
class SupportsWorkload(Protocol):
    def expect(self, evaluation_count: float, /) -> Target | None:
        """Return an equivalent target on the fastest back end for `evaluation_count` points.

        None means that this target is already suitable.
        """


@runtime_checkable
class SupportsCostEstimate(Protocol):
    def work(self) -> float:
        """Estimate the nanoseconds per point of a batch, gradient included, deterministically."""


@runtime_checkable
class SupportsPriorDraws(Protocol):
    def prior_points(self, count: int, rng: Rng) -> Array:
        """Return flat draws from the prior, of shape (count, size), with NaN where it cannot be sampled."""


@runtime_checkable
class SupportsData(Protocol):
    def data(self) -> dict[str, dict[str, Array]]:
        """Return the groups "observed_data" and "constant_data", omitting any that the model lacks."""


@runtime_checkable
class SupportsDigest(Protocol):
    def compute_digest(self) -> str | None:
        """Return a hash of the model's definition that is equal across processes, or None if it has none."""


@runtime_checkable
class SupportsNormalizer(Protocol):
    def compute_log_normalizer(self) -> float | None:
        """Return the log density minus that of the normalised model, or None to omit the log evidence.

        For a prior that integrates to 1 / 6 this is -log(6).
        """


@runtime_checkable
class SupportsLogLikelihood(Protocol):
    def log_likelihood(self, points: Array) -> dict[str, Array]:
        """Return the unscaled pointwise log likelihood of each observed variable, as (point_count, ...)."""


@runtime_checkable
class SupportsLogLikelihoodLabels(Protocol):
    def get_log_likelihood_labels(self) -> Labels:
        """Return the labels of `log_likelihood`, if a term drops axes other than the last."""


@runtime_checkable
class SupportsLogPrior(Protocol):
    def compute_log_prior(self, points: Array) -> dict[str, Array]:
        """Return the elementwise log prior of each free variable, with no Jacobian, as (point_count, ...)."""

    def get_log_prior_labels(self) -> Labels:
        """Return the labels of the arrays of `compute_log_prior`."""


@runtime_checkable
class SupportsGroupAttributes(Protocol):
    def get_group_attrs(self) -> Mapping[str, str]:
        """Return the attributes that the modelling library gives every group of its own results."""


@runtime_checkable
class SupportsUnconstrainedNames(Protocol):
    @property
    def unconstrained_names(self) -> Mapping[str, str]:
        """Maps the name of each transformed value to its variable, such as "sigma_log__" to "sigma"."""


@runtime_checkable
class SupportsSeparation(Protocol):
    def separable(self, block: Block) -> Separable | Sequence[Separable] | None:
        """Return the set, or the disjoint sets, of conditionally independent elements of a discrete block."""


@runtime_checkable
class SupportsMarginalization(Protocol):
    def summed_out(self) -> Target | None:
        """Return a `Marginalized` target, or None if no discrete latent can be marginalised."""


@runtime_checkable
class Marginalized(Protocol):
    """A target from which discrete latents have been marginalised."""

    whole: Target  # the unmarginalised target, whose `summed_out` returned this one

    def complete(self, points: Array) -> Array:
        """Return points of `whole`, with a conditional draw of the marginalised latents."""


@runtime_checkable
class SupportsExplanation(Protocol):
    def explain(self, points: Array) -> str:
        """Return a message that explains why the log density is non-finite at all of `points`."""


@runtime_checkable
class SupportsSingularityCheck(Protocol):
    def explain_singularity(self, points: Array) -> str:
        """Return a message that names a covariance matrix that is singular at most `points`, or ""."""


@runtime_checkable
class SupportsHierarchy(Protocol):
    def sites(self) -> Sequence[Site]:
        """Return the hierarchical sites in topological order, parents first."""


@runtime_checkable
class SupportsLatentStructure(Protocol):
    def get_latent_structure(self) -> LatentStructure | None:
        """Return the model's structure as a latent Gaussian model, or None if it has none."""

    def may_have_latent_field(self) -> bool:
        """Return False, quickly, for a model that is too simple to gain from that structure."""


@runtime_checkable
class SupportsConcavityProof(Protocol):
    def is_log_concave(self) -> bool:
        """Return whether the log density is proved concave, so that it has one mode and no plateau."""


@runtime_checkable
class SupportsCompiledSampling(Protocol):
    def compile_for_nutpie(self) -> Callable[[Array], Any] | None:
        """Return a function from a flat initial point to a model for `nutpie.sample`, or None on failure.

        The model's unconstrained draws are flat points, and its log density is this target's.
        """


@runtime_checkable
class SupportsExternalFit(Protocol):
    def read_fit(self, fitted: object) -> Any:
        """Convert the modelling library's variational fit to an `Approximation`, or return None."""


@runtime_checkable
class SupportsMinibatches(Protocol):
    def minibatches(self, batch_size: int | None) -> Batches | None:
        """Return minibatch estimators, or None if neither `batch_size` nor the model requests them."""


@runtime_checkable
class SupportsRows(Protocol):
    def rows(self) -> Rows:
        """Return the latents and the data of each row, for an amortised fit."""


@runtime_checkable
class SupportsJacobian(Protocol):
    def log_jacobian(self, names: Sequence[str]) -> Differentiable | None:
        """Return the log Jacobian of the transforms of the variables `names`, or None if it is zero."""


@runtime_checkable
class SupportsPredictive(Protocol):
    def posterior_predictive(self, posterior: Any, rng: Rng) -> dict[str, Array] | None:
        """Sample the observed variables given a posterior Dataset. Returns None if there is no sampler."""


@runtime_checkable
class SupportsNewData(Protocol):
    def with_data(self, data: Mapping[str, Any]) -> AbstractContextManager[Target]:
        """Return a context in which the yielded target is this model on `data`."""


@runtime_checkable
class SupportsUnconstraining(Protocol):
    def unconstrain(self, values: Mapping[str, Array]) -> Array:
        """Invert `constrain`: return the points of the free variables' `values`, which have draws first."""


@runtime_checkable
class SupportsHoldingOut(Protocol):
    def build_masked_target(self, name: str, shape: tuple[int, ...]) -> tuple[Target, str]:
        """Return a target with the same layout, and the name of a mask that its `with_data` accepts.

        The mask has the `shape` of the log likelihood of the variable `name`. A 0 holds out that element.
        """


@runtime_checkable
class SupportsSimulation(Protocol):
    def simulate(self, count: int, rng: Rng) -> Simulations:
        """Draw `count` data sets from the prior predictive distribution, or raise ModelError."""


def require_capability[C](target: Target, capability: type[C], option: str) -> C:
    """Return `target` as a `capability`, or raise a ModelError that names the `option` that requires it."""
    if not isinstance(target, capability):
        member_names = ", ".join(sorted(get_protocol_members(capability)))
        remedy = f" Omit {option}." if "=" in option else ""  # a function's name is not an argument to omit
        raise ModelError(
            f"{option} requires a model whose adapter defines {member_names}, as PyMC's does, but "
            f"{type(target).__name__} does not.{remedy}"
        )
    return target


def compute_uncompiled_density(target: Target, points: Array) -> Array:
    if isinstance(target, SupportsUncompiledDensity):
        return target.density_once(points)
    return target.density(points)


def estimate_cost_nanoseconds(target: Target) -> float:
    """Return the cost of one point with its gradient, or inf if `target` has no estimate."""
    return target.work() if isinstance(target, SupportsCostEstimate) else np.inf


def is_expensive(target: Target) -> bool:
    """Return whether evaluations are known to cost so much that their count decides a run's time."""
    return MIN_EXPENSIVE_NANOSECONDS < estimate_cost_nanoseconds(target) < np.inf


def sample_prior(target: Target, count: int, rng: Rng) -> Array:
    """Return flat points of shape (count, size), with NaN where the prior cannot be sampled."""
    if isinstance(target, SupportsPriorDraws):
        return target.prior_points(count, rng)
    return np.full((count, target.layout.size), np.nan)


def get_data(target: Target) -> dict[str, dict[str, Array]]:
    return target.data() if isinstance(target, SupportsData) else {}


def get_unconstrained_names(target: Target) -> Mapping[str, str]:
    return target.unconstrained_names if isinstance(target, SupportsUnconstrainedNames) else {}


def get_log_likelihood_labels(target: Target) -> Labels:
    if isinstance(target, SupportsLogLikelihoodLabels):
        return target.get_log_likelihood_labels()
    return target.labels


def get_group_attrs(target: Target) -> Mapping[str, str]:
    return target.get_group_attrs() if isinstance(target, SupportsGroupAttributes) else {}


def compute_model_digest(target: Target) -> str | None:
    return target.compute_digest() if isinstance(target, SupportsDigest) else None


def compute_log_normalizer(target: Target) -> float | None:
    """See `SupportsNormalizer`. A target without that capability is assumed to be normalised."""
    unmarginalized = get_unmarginalized_target(target)
    return unmarginalized.compute_log_normalizer() if isinstance(unmarginalized, SupportsNormalizer) else 0.0


def get_sites(target: Target) -> Sequence[Site]:
    return target.sites() if isinstance(target, SupportsHierarchy) else ()


def get_latent_structure(target: Target) -> LatentStructure | None:
    return target.get_latent_structure() if isinstance(target, SupportsLatentStructure) else None


def marginalize_discrete(target: Target) -> Target | None:
    return target.summed_out() if isinstance(target, SupportsMarginalization) else None


def get_unmarginalized_target(target: Target) -> Target:
    return target.whole if isinstance(target, Marginalized) else target


def sample_marginalized(target: Target, points: Array) -> Array:
    """Sample the marginalised latents given `points`, in the layout of `get_unmarginalized_target`."""
    return target.complete(points) if isinstance(target, Marginalized) else points
