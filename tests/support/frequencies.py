"""Judging how often each step is drawn."""

import numpy as np
from scipy import stats


def assert_frequencies(drawn, eligible, masses=None):
    drawn, eligible = np.ravel(drawn), np.asarray(eligible)
    masses = np.ones(len(eligible)) if masses is None else np.asarray(masses)
    assert np.isin(drawn, eligible).all()
    counts = np.bincount(np.searchsorted(eligible, drawn), minlength=len(eligible))
    expected = len(drawn) * masses / masses.sum()
    assert expected.min() >= 5, "too few draws for this test to mean anything"
    assert stats.chisquare(counts, expected).pvalue > 1e-4


def draws(sampler, *arguments, rounds=200, **options):
    """Ids from many batches of a usual size, where a bias against rejected draws would show."""
    return np.stack([sampler(*arguments, fields=["id"], **options)["id"] for _ in range(rounds)])
