"""Fits a marketing-mix model through `patch_pymc`. `.ci/run` runs this where pymc-marketing is installed."""

import tempfile
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
from pymc_marketing.mmm import MMM, GeometricAdstock, LogisticSaturation

import vbrefine as vb

WEEK_COUNT, MAX_LAG, NOISE_SD = 120, 4, 0.1
DECAY_RATES = {"tv": 0.6, "search": 0.2}


def simulate_data() -> tuple[pd.DataFrame, pd.Series, np.ndarray]:
    """Return the predictors, the sales, and the expected sales."""
    rng = np.random.default_rng(0)
    predictors = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=WEEK_COUNT, freq="W-MON")})
    expected_sales = np.full(WEEK_COUNT, 2.0)
    for channel, rate in DECAY_RATES.items():
        predictors[channel] = rng.uniform(size=WEEK_COUNT) ** 2
        weights = rate ** np.arange(MAX_LAG)
        adstock = np.convolve(predictors[channel], weights / weights.sum())[:WEEK_COUNT]
        expected_sales += 2 * np.tanh(1.5 * adstock)
    return predictors, pd.Series(rng.normal(expected_sales, NOISE_SD), name="y"), expected_sales


def check_marketing_mix() -> None:
    predictors, sales, expected_sales = simulate_data()
    mmm = MMM(
        date_column="date",
        channel_columns=list(DECAY_RATES),
        adstock=GeometricAdstock(l_max=MAX_LAG),
        saturation=LogisticSaturation(),
        yearly_seasonality=1,
    )
    with vb.patch_pymc():
        mmm.fit(predictors, sales, chains=4, draws=500, target_accept=0.9, random_seed=0, progressbar=False)
    posterior = mmm.idata["posterior"]
    print(posterior.attrs["reason"], f"Sampling took {posterior.attrs['sampling_time']:.1f} s.")
    assert posterior.attrs["verdict"] == "trusted"
    assert not az.diagnose(mmm.idata, var_names=[rv.name for rv in mmm.model.free_RVs])
    rates = posterior["adstock_alpha"].sel(channel=list(DECAY_RATES)).values
    assert rates.shape == (4, 500, 2)
    errors = np.abs(rates.mean(axis=(0, 1)) - list(DECAY_RATES.values()))
    np.testing.assert_array_less(errors, 4 * rates.std(axis=(0, 1)))
    np.testing.assert_array_less(rates.std(axis=(0, 1)), 0.05)  # the prior's is 0.19

    with tempfile.TemporaryDirectory() as directory:
        mmm.save(path := str(Path(directory) / "mmm.nc"))
        loaded = MMM.load(path)
        assert loaded.idata["posterior"].attrs["verdict"] == "trusted"
        assert posterior.attrs["reason"] in vb.report(loaded.idata).html
        predicted = loaded.predict(predictors, progressbar=False, random_seed=0) * sales.abs().max()
    assert np.sqrt(np.mean((np.ravel(predicted) - expected_sales) ** 2)) < NOISE_SD / 2


if __name__ == "__main__":
    check_marketing_mix()
