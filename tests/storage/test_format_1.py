"""Files written in format 1 load, report, and work as `start=` and `store=`."""

import json
import shutil
import subprocess
import sys
import tarfile
import zlib
from functools import cache
from inspect import isabstract
from pathlib import Path

import numpy as np
import pytest

import vbrefine as vb
from data.format_1.cases import CASES, COMMON_OPTIONS, NEW_ROWS, CountingExecutor
from vbrefine.refiners.mcmc_state import MCMCState
from vbrefine.storage import format_1
from vbrefine.storage.objects import read_object
from vbrefine.storage.serialization import import_tagged_class
from vbrefine.target.adapters import create_target
from vbrefine.target.capabilities import get_sites

pytestmark = pytest.mark.filterwarnings("ignore::vbrefine.errors.UntrustedPosteriorWarning")

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
EXPECTED = json.loads((DATA_DIRECTORY / "format_1" / "expected.json").read_text())
SCHEMA = json.loads((DATA_DIRECTORY / "format_2_schema.json").read_text())
CHECKPOINTS = [name for name, case in CASES.items() if case.interrupt_after is not None]
FINISHED = [name for name in CASES if name not in CHECKPOINTS]

load_cached = cache(vb.load)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format_1")
    with tarfile.open(DATA_DIRECTORY / "format_1" / "results.tar.xz") as archive:
        archive.extractall(directory)
    return {name: directory / f"{name}.nc" for name in CASES}


@cache
def get_model(make_model):
    return make_model()


def refine_case(name, **options):
    case = CASES[name]
    return vb.refine(get_model(case.make_model), **COMMON_OPTIONS | case.options | options)


def read_group(name, group):
    return read_object(group, get_sites(create_target(get_model(CASES[name].make_model), "auto")))


def list_stages(tree):
    return [tree["stages"][name] for name in vb.summary(tree).index]


def assert_approximations_match(name, tree):
    """Compare by position, because a stage is renamed when another of its kind is added."""
    expected = EXPECTED[name]
    for stage_name, stage in zip(expected["stages"], list_stages(tree), strict=False):
        if reference := expected["approximations"].get(stage_name):
            with np.errstate(divide="ignore"):
                actual = read_group(name, stage["approximation"]).log_density(np.array(reference["points"]))
            np.testing.assert_allclose(actual, reference["log_density"], rtol=1e-8)


def assert_stages_preserved(tree, stored, stage_count):
    result_stages, stored_stages = list_stages(tree)[:stage_count], list_stages(stored)[:stage_count]
    for result_stage, original in zip(result_stages, stored_stages, strict=True):
        assert result_stage.attrs["seconds"] == original.attrs["seconds"]  # not computed again
        assert result_stage["posterior"].to_dataset().equals(original["posterior"].to_dataset())


def find_objects(serialized):
    if isinstance(serialized, dict):
        if serialized.keys() == {"tag", "fields"}:
            yield serialized
        serialized = list(serialized.values())
    if isinstance(serialized, list):
        for item in serialized:
            yield from find_objects(item)


@pytest.mark.parametrize("name", CASES)
def test_fixture_loads_with_recorded_values(name, paths):
    tree, expected = load_cached(paths[name]), EXPECTED[name]
    assert tree.attrs["format_version"] == 1
    assert tree.attrs["verdict"] == expected["verdict"]
    assert tree.attrs["reason_code"] == expected["reason_code"]
    assert list(vb.summary(tree).index) == expected["stages"]
    checksums = {key: zlib.crc32(variable.values.tobytes()) for key, variable in tree["posterior"].items()}
    assert checksums == expected["posterior_crc32"]
    assert_approximations_match(name, tree)


def test_recorded_values_detect_swapped_fields(paths, monkeypatch):
    renamed_fields = format_1.RENAMED_FIELDS.get("gaussian", {})
    first, second = (renamed_fields.get(name, name) for name in ("shift", "scale"))
    swapped_fields = renamed_fields | {"shift": second, "scale": first}
    monkeypatch.setitem(format_1.RENAMED_FIELDS, "gaussian", swapped_fields)
    with np.errstate(invalid="ignore"), pytest.raises(AssertionError, match="Not equal"):
        assert_approximations_match("bimodal", load_cached(paths["bimodal"]))


def test_fixtures_cover_every_format_1_class_and_migrate_to_pinned_schema(paths):
    covered_tags = set()
    for path in paths.values():
        for node in load_cached(path).subtree:
            for migrated in find_objects(format_1.migrate_format_1(json.loads(node.attrs.get("form", "0")))):
                covered_tags.add(migrated["tag"])
                assert migrated["fields"].keys() <= set(SCHEMA[migrated["tag"]]), migrated["tag"]
    tags = set(format_1.TAG_BY_FORMAT_1_PATH.values())
    assert len(tags) == 35
    assert covered_tags == {tag for tag in tags if not isabstract(import_tagged_class(tag))}


@pytest.mark.parametrize("name", ["bimodal", "checkpoint_hmc_sample"])
def test_fixture_renders_html_report(name, paths, tmp_path):
    vb.report(load_cached(paths[name]), tmp_path / "report.html")
    assert EXPECTED[name]["verdict"] in (tmp_path / "report.html").read_text().lower()


@pytest.mark.parametrize("name", CASES)
def test_start_keeps_all_stages(name, paths):
    stored = load_cached(paths[name])
    tree = refine_case(name, start=stored, method="importance")
    assert tree.attrs["format_version"] == 2
    assert_stages_preserved(tree, stored, len(EXPECTED[name]["stages"]))
    assert_approximations_match(name, tree)
    fit_count = sum(stage.attrs["kind"] == "fit" for stage in list_stages(tree))
    assert fit_count == (2 if name == "checkpoint_fit" else 1)


@pytest.mark.parametrize("name", FINISHED)
def test_finished_store_is_returned_without_sampling(name, paths, tmp_path):
    executor = CountingExecutor()
    tree = refine_case(name, store=shutil.copy(paths[name], tmp_path), executor=executor)
    assert list(vb.summary(tree).index) == EXPECTED[name]["stages"]
    assert_stages_preserved(tree, load_cached(paths[name]), len(EXPECTED[name]["stages"]))
    assert executor.evaluation_count == 0


def test_store_with_other_options_holds_both_formats(paths, tmp_path):
    store = shutil.copy(paths["lkj"], tmp_path)
    refine_case("lkj", store=store, method="importance")
    tree = vb.load(store)
    assert tree.attrs["format_version"] == 2
    assert "class" in json.loads(tree["stages/hmc/approximation"].attrs["form"])
    assert "tag" in json.loads(tree["stages/importance/approximation"].attrs["form"])
    assert_stages_preserved(tree, load_cached(paths["lkj"]), 2)
    assert_approximations_match("lkj", tree)
    assert_stages_preserved(refine_case("lkj", start=tree, method="importance"), tree, len(tree["stages"]))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoint_resumes_to_trusted_result(name, paths, tmp_path):
    store, executor = shutil.copy(paths[name], tmp_path), CountingExecutor()
    tree = refine_case(name, store=store, executor=executor)
    assert tree.attrs["verdict"] == "trusted"
    assert tree.attrs["format_version"] == 2
    assert list(vb.summary(tree).index[:2]) == ["fit", CASES[name].options["method"]]
    finished_count = EXPECTED[name]["finished_stage_count"]
    assert_stages_preserved(tree, load_cached(paths[name]), finished_count)
    if finished_count:  # a fit replays its evaluations only while the optimiser is unchanged
        costs = vb.summary(tree)[["gradient_evaluations", "density_evaluations"]].to_numpy()
        # A restarted stage would have performed every evaluation that it reports.
        assert executor.evaluation_count < costs[finished_count:].sum()


def test_migrated_phases_are_those_that_hmc_uses(paths, monkeypatch):
    """An unknown phase raises no error, so resuming alone would not detect a missing `RENAMED_VALUES`."""
    names = [name for name in CHECKPOINTS if name.startswith("checkpoint_hmc")]
    migrated = [read_group(name, load_cached(paths[name])["checkpoint"]).state.phase for name in names]
    phases, initialize = [], MCMCState.__init__

    def record_phase(state, *args, **kwargs):
        initialize(state, *args, **kwargs)
        phases.append(state.phase)

    monkeypatch.setattr(MCMCState, "__init__", record_phase)
    refine_case(names[0])
    assert migrated == list(dict.fromkeys(phases))


def test_new_process_imports_only_modules_that_file_needs(paths):
    script = """
import json, sys
import vbrefine as vb
from vbrefine.storage.objects import read_object

def find_optional_modules():
    markers = (".conjugate", ".exponential_families")
    return [name for name in sys.modules if name in ("jax", "flowjax") or any(map(name.count, markers))]

amortized, bimodal, conjugate = map(vb.load, sys.argv[2:])
encoded = vb.encode(amortized, {"x": json.loads(sys.argv[1])})
model = vb.LogDensity(lambda values: -values["x"] ** 2, {"x": 0.0}, vectorized=True)
vb.refine(model, start=bimodal, target_ess=50, random_seed=1, progressbar=False)
assert not find_optional_modules(), find_optional_modules()
read_object(conjugate["stages/fit/approximation"], ())
assert find_optional_modules() and "jax" not in sys.modules
print(json.dumps({name: variable.values.tolist() for name, variable in encoded.items()}))
"""
    arguments = [paths[name] for name in ("amortized", "bimodal", "conjugate_em")]
    rows = json.dumps(NEW_ROWS["x"].tolist())
    output = subprocess.check_output([sys.executable, "-c", script, rows, *arguments])
    for name, expected in EXPECTED["amortized"]["encoded"].items():
        np.testing.assert_allclose(json.loads(output)[name], expected, rtol=1e-8)
