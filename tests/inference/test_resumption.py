"""`store=` and `start=` reuse a result only for the same model and the same request."""

import json
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytest

import exact
import vbrefine as vb
from vbrefine.inference.request import compute_initvals_digest
from vbrefine.results.fingerprint import is_same_model, is_same_posterior
from vbrefine.target.adapters import create_target

EDITS = [
    {"offset": 1.001},
    {"upper": 1000},
    {"lower": 20, "upper": 30},
    {"labels": "ba"},
    {"dim": "other"},
    {"cutoff": 2.0},
    {"rows": [8, 9]},
]


def build_model(lower=0, upper=10, offset=1.0, labels="ab", dim="group", cutoff=None, rows=(0, 1)):
    with pm.Model(coords={dim: list(labels), "row": rows}) as model:
        mu = pm.Normal("mu")
        pm.Normal("effect", dims=dim)
        pm.Uniform("cost", lower, upper)
        pm.Normal("y", mu, 1, observed=[1.0, 0.5], dims="row")
        pm.Deterministic("prediction", mu + offset * np.ones(300))
        if cutoff is not None:
            pm.Potential("constraint", pm.math.switch(mu < cutoff, 0, -np.inf))
    return model


def build_density(excluded=(0, 0)):
    def compute_log_density(values):
        x = values["x"]
        return np.where((excluded[0] < x) & (x < excluded[1]), -np.inf, -(x**2) / 2)

    return vb.LogDensity(compute_log_density, {"x": 0.0}, gradient=lambda v: {"x": -v["x"]}, vectorized=True)


@dataclass
class Normal:
    sd: float

    def sample(self, count, rng):
        return self.sd * rng.standard_normal((count, 1))

    def log_density(self, points):
        return -((points[:, 0] / self.sd) ** 2) / 2 - np.log(self.sd * np.sqrt(2 * np.pi))


def remove_digest(tree):
    """Reduce the fingerprint to that of the first release."""
    tree = tree.copy(deep=True)
    attrs = {name: tree["fingerprint"].attrs[name] for name in ("layout", "data", "deterministics")}
    stored = tree["fingerprint"].to_dataset().drop_vars("constrained")
    stored = stored.drop_isel(value=range(4, stored.sizes["point"])).isel(point=slice(4))
    tree["fingerprint"].dataset = stored.drop_attrs().assign_attrs(attrs)
    return tree


def list_stages(tree):
    return list(vb.summary(tree).index)


@pytest.fixture(scope="module")
def tree():
    return exact.refine_quietly(build_model())


@pytest.mark.parametrize("edit", EDITS, ids=str)
def test_edited_model_does_not_match(tree, edit):
    target = create_target(build_model(**edit))
    assert not is_same_model(tree, target)
    assert is_same_posterior(remove_digest(tree), target)  # the control: four points miss the edit
    assert not is_same_model(remove_digest(tree), target)


def test_rebuilt_model_matches(tree):
    assert is_same_model(tree, create_target(build_model()))
    assert is_same_model(remove_digest(tree), create_target(build_model()))


def test_relabelled_root_posterior_still_matches(tree):
    relabelled = tree.copy()
    relabelled["posterior"] = tree["posterior"].to_dataset().assign_coords(group=["A", "B"])
    assert is_same_model(relabelled, create_target(build_model()))


def test_edited_model_is_rejected_by_store_and_keeps_no_stage_of_start(tree, tmp_path):
    vb.save(tree, store := tmp_path / "run.nc")
    with pytest.raises(vb.ModelError, match="another model"):
        exact.refine_quietly(build_model(upper=1000), store=store)
    assert (
        exact.refine_quietly(build_model(upper=1000), start=tree)["stages/fit/posterior"]["cost"].max() > 100
    )


def test_digest_from_other_library_versions_falls_back_on_values(tree):
    target = create_target(build_model())
    target.compute_digest = lambda: "current"
    stored = tree.copy(deep=True)
    stored["fingerprint"].attrs |= {"digest": "earlier", "versions": json.dumps({"pymc": pm.__version__})}
    assert not is_same_model(stored, target)
    stored["fingerprint"].attrs["versions"] = json.dumps({"pymc": "6.0.0"})
    assert is_same_model(stored, target)
    assert not is_same_model(stored, create_target(build_model(offset=2.0)))


def test_draws_rounded_to_a_bound_do_not_reject_the_same_model():
    with pm.Model() as model:
        pm.Beta("p", 0.05, 0.05)
    tree = exact.refine_quietly(model, method="importance")
    assert (tree["stages/importance/posterior"]["p"] == 1).any()
    assert is_same_model(remove_digest(tree), create_target(model))


@pytest.mark.parametrize("method", ["importance", "hmc"])
@pytest.mark.parametrize(
    ("before", "after"), [((0, 0), (0.9, 1.1)), ((0, 0), (2.7, np.inf)), ((2.7, np.inf), (0, 0))]
)
def test_changed_support_of_a_log_density_is_detected(method, before, after):
    tree = exact.refine_quietly(build_density(before), method=method)
    assert is_same_model(tree, build_density(before))
    assert not is_same_model(tree, build_density(after))


def test_other_initvals_run_a_new_fit_and_keep_earlier_stages(tmp_path):
    options = {"store": tmp_path / "run.nc", "method": "importance"}
    first = exact.refine_quietly(build_density(), initvals={"x": 1}, **options)
    assert exact.refine_quietly(build_density(), initvals={"x": np.array(1.0)}, **options).identical(first)
    second = exact.refine_quietly(build_density(), initvals={"x": 2}, **options)
    assert second["stages/fit_1/posterior"].identical(first["stages/fit/posterior"])
    assert "fit_1" in list_stages(exact.refine_quietly(build_density(), initvals={"x": 2}, start=first))
    assert "fit_1" not in list_stages(exact.refine_quietly(build_density(), initvals={"x": 1}, start=first))


def test_initvals_digest_depends_on_values_and_order_of_starts():
    assert compute_initvals_digest([]) is compute_initvals_digest([{}]) is None
    assert compute_initvals_digest([{"a": 1, "b": "prior"}]) == compute_initvals_digest(
        [{"b": "prior", "a": 1.0}]
    )
    assert compute_initvals_digest([{"a": 1}, {"a": 2}]) != compute_initvals_digest([{"a": 2}, {"a": 1}])


def test_other_approximation_is_not_answered_from_the_store(tmp_path):
    options = {"store": tmp_path / "run.nc", "method": "importance"}
    first = exact.refine_quietly(build_density(), family=Normal(1.2), **options)
    assert exact.refine_quietly(build_density(), family=Normal(1.2), **options).identical(first)
    second = exact.refine_quietly(build_density(), family=Normal(3.0), **options)
    assert second["stages/fit/posterior"]["x"].std() > 2.5


def test_other_start_adds_its_stages_to_the_store(tmp_path):
    options = {"store": tmp_path / "run.nc", "method": "hmc", "target_ess": 100}
    starts = [vb.fit(build_density(), Normal(sd), random_seed=1) for sd in (1.2, 3.0)]
    exact.refine_quietly(build_density(), start=starts[0], **options)
    second = exact.refine_quietly(build_density(), start=starts[1], **options)
    assert list_stages(second) == ["fit_1", "hmc_1", "fit", "hmc"]
    assert second["stages/fit/posterior"].identical(starts[1]["stages/fit/posterior"])
    for start in (starts[1], options["store"]):
        assert exact.refine_quietly(build_density(), start=start, **options).identical(second)


def test_request_stored_as_repr_is_still_recognised(tmp_path):
    options = {"family": vb.LowRank(rank=2), "method": "hmc", "target_ess": 100, "random_seed": None}
    tree = exact.refine_quietly(build_density(), **options)
    family = "LowRank(point=(), batch_size=None, rank=2)"
    goal = "Goal(target_ess=100.0, draws=0, chains=8, deterministics=(), fixed_family=True)"
    tree.attrs["request"] = f"({family}, HMC(target_accept=0.85), {goal}, False, None)"
    tree["stages/fit"].attrs["options"] = family
    vb.save(tree, store := tmp_path / "run.nc")
    assert exact.refine_quietly(build_density(), store=store, **options).identical(tree)
    longer = exact.refine_quietly(build_density(), store=store, **options | {"target_ess": 200})
    assert list_stages(longer) == ["fit", "hmc_1", "hmc"]
