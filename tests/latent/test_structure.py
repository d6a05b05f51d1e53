"""However a Gaussian model is written, its conditional map must whiten PyMC's own density exactly."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import sparse

import vbrefine as vb
from vbrefine.families.selection import select_family
from vbrefine.latent.assembly import get_analysis
from vbrefine.latent.conditional import ConditionalGaussians
from vbrefine.latent.sites import Expansion
from vbrefine.target.adapters import create_target

SIZE, RNG = 48, np.random.default_rng(0)
TIMES, FIRST, SECOND = np.linspace(0, 5, SIZE)[:, None], np.arange(SIZE) % 24, RNG.integers(20, size=SIZE)
RING = np.roll(np.eye(SIZE), 1, axis=0) + np.roll(np.eye(SIZE), -1, axis=0)
START = pm.Normal.dist(0, 2)


def add_noise(name="z", shape=SIZE):
    return pm.Normal(name, shape=shape)


def make_kernel(scale):
    return scale**2 * pm.gp.cov.Matern32(1, pm.LogNormal("length"))


def add_potential_field(scale):
    field = pm.Flat("field", shape=SIZE)
    pm.Potential("prior", pm.logp(pm.Normal.dist(0, scale), np.diff(np.eye(SIZE), 2, axis=0) @ field))
    return field


def add_precision_field(scale):
    field = pm.Flat("field", shape=SIZE)
    pm.Potential("prior", -field @ ((2.5 * np.eye(SIZE) - pm.Uniform("strength") * RING) @ field) / scale)
    return field


def add_correlated_slopes(scale):
    factor, *_ = pm.LKJCholeskyCov("factor", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
    effects = pm.MvNormal("effects", 0, chol=factor, shape=(24, 2))
    return effects[FIRST, 0] + effects[FIRST, 1] * TIMES[:, 0] + scale * add_noise(shape=20)[SECOND]


def add_centred_walk(scale):
    walk = pt.concatenate([[0.0], scale * add_noise(shape=SIZE - 1)]).cumsum()
    return walk - walk.mean() + pm.Normal("level")


FIELDS = {
    "random walk": lambda scale: pm.GaussianRandomWalk("field", 0.1, scale, init_dist=START, shape=SIZE),
    "autoregression": lambda scale: pm.AR(
        "field", pm.Normal("rho", 0, 0.3, shape=3), scale, init_dist=START, shape=SIZE
    ),
    "cumulative sum": lambda scale: pm.Normal("start") + (0.2 + scale * add_noise()).cumsum(),
    "local trend": lambda scale: (
        (scale * add_noise()).cumsum() + pm.HalfNormal("jitter") * add_noise("w")
    ).cumsum(),
    "integrated walk": lambda scale: scale * add_noise().cumsum().cumsum(),
    "panel": lambda scale: (scale * add_noise(shape=(SIZE, 2))).cumsum(axis=0).sum(axis=1),
    "centred walk": add_centred_walk,
    "potential": add_potential_field,
    "precision": add_precision_field,
    "icar": lambda scale: scale * pm.ICAR("field", RING) + pm.Flat("level") + add_noise(),
    "scaled icar": lambda scale: pm.ICAR("field", RING, sigma=scale),
    "car": lambda scale: pm.CAR("field", np.zeros(SIZE), RING, pm.Uniform("alpha"), scale),
    "sparse car": lambda scale: pm.CAR(
        "field", np.ones(SIZE), sparse.csr_matrix(RING), pm.Uniform("alpha"), scale
    ),
    "process": lambda scale: pm.gp.Latent(cov_func=make_kernel(scale)).prior("field", TIMES),
    "kernel": lambda scale: pm.MvNormal("field", pm.Normal("level"), make_kernel(scale)(TIMES), shape=SIZE),
    "basis": lambda scale: pm.gp.HSGP([40], c=2, cov_func=make_kernel(scale)).prior("field", TIMES),
    "crossed": lambda scale: pm.ZeroSumNormal("field", scale, shape=40)[FIRST] + add_noise(shape=20)[SECOND],
    "slopes": add_correlated_slopes,
    "written": lambda scale: pt.zeros(SIZE)[1:].set(scale * add_noise()[1:]).cumsum()[::-1][SECOND].inc(1.0),
}
FEW_EFFECTS = ("slopes",)  # at this size


def build_model(add_field):
    with pm.Model() as model:
        pm.Normal(
            "y", add_field(pm.HalfNormal("scale")), pm.HalfNormal("noise"), observed=np.sin(2 * TIMES[:, 0])
        )
    return model


@pytest.mark.parametrize("name", FIELDS)
def test_conditional_map_whitens_gaussian_model(name):
    target, rng = create_target(build_model(FIELDS[name])), np.random.default_rng(1)
    structure = target.get_latent_structure()
    size, row_count = structure.latent_count, structure.curvature_pattern.shape[0]
    reference = target.initial_point({})[structure.hyper_indices]
    conditionals = ConditionalGaussians(
        structure, Expansion(reference, rng.normal(size=row_count), np.ones(row_count))
    )
    points, whitened = reference + rng.normal(0, 0.3, (2, len(reference))), rng.normal(size=(6, size))
    maps = conditionals.build_maps(points)

    def compute_score_error(maps):
        gradients = target.evaluate(structure.join_points(points.repeat(3, axis=0), maps.forward(whitened)))[
            1
        ]
        return np.abs(maps.pull_back(gradients[:, structure.latent_indices]) + whitened).max()

    assert compute_score_error(maps) < 1e-5
    assert compute_score_error(maps.select([1, 0])) > 1e-2  # control: other hyperparameters
    np.testing.assert_allclose(maps.inverse(maps.forward(whitened)), whitened, atol=1e-7)
    jacobian = np.subtract(*(maps.select([1]).forward(factor * np.eye(size)) for factor in (1, 0)))
    assert maps.log_jacobians[1] == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-6)
    assert select_family(target).name == ("structured" if name in FEW_EFFECTS else "latentgaussian")


@pytest.mark.parametrize("name", ["random walk", "local trend", "centred walk", "icar"])
def test_storage_is_linear_for_sparse_model(name):
    structure = create_target(build_model(FIELDS[name])).get_latent_structure()
    assert get_analysis(structure).ordering.value_count < 12 * structure.latent_count
    assert structure.predictors.constants.nnz < 12 * structure.latent_count


OTHER_MODELS = {
    "fullrank": lambda scale: RNG.normal(size=(SIZE, 8)) @ add_noise(shape=8),
    "structured": lambda scale: (scale * add_noise())[FIRST] + (scale * add_noise("w"))[FIRST] * TIMES[:, 0],
}


@pytest.mark.parametrize("expected", OTHER_MODELS)
def test_regression_and_grouped_effects_keep_their_families(expected):
    assert select_family(create_target(build_model(OTHER_MODELS[expected]))).name == expected


def test_product_of_large_variables_is_rejected():
    model = build_model(lambda scale: (add_noise() * add_noise("w")).cumsum())
    assert select_family(create_target(model)).name != "latentgaussian"
    with pytest.raises(vb.ModelError, match="family='latentgaussian' does not support this model"):
        vb.refine(model, family="latentgaussian")
