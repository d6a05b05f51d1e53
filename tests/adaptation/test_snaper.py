import numpy as np
import pytest

from vbrefine.adaptation.snaper import SnaperState


@pytest.mark.parametrize("widest_sd", [2.0, 8.0])
def test_length_converges_to_maximum_of_criterion(widest_sd):
    """On a Gaussian the criterion is sin(x)^2 / x, for x the length in sd. Its maximum has tan(x) = 2x."""
    rng, sd = np.random.default_rng(0), np.append(widest_sd, np.ones(9))
    state, lengths = SnaperState.create(10), [1.5]
    for _ in range(600):
        starts, momenta = sd * rng.standard_normal((8, 10)), rng.standard_normal((8, 10))
        cosine, sine = np.cos(lengths[-1] / sd), np.sin(lengths[-1] / sd)
        ends, velocities = cosine * starts + sine * sd * momenta, cosine * momenta - sine * starts / sd
        state, factor = state.update(starts, ends, velocities, np.full(8, lengths[-1]), np.ones(8))
        lengths.append(lengths[-1] * factor)
    assert np.median(lengths[200:]) / widest_sd == pytest.approx(1.166, rel=0.15)
