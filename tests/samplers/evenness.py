"""A chi-squared test, for counts that chance alone should explain."""

import numpy as np


def assert_even(counts, weights=None, freedom=None):
    """Fail if `counts` are too far from the proportions of `weights`, or too close to be random."""
    counts = np.asarray(counts, float)
    weights = np.ones_like(counts) if weights is None else np.asarray(weights, float)
    expected = weights * counts.sum() / weights.sum()
    freedom = freedom or counts.size - 1
    chi_squared = ((counts - expected) ** 2 / expected).sum()
    # Wilson and Hilferty: the cube root is close to normal.
    variance = 2 / (9 * freedom)
    score = ((chi_squared / freedom) ** (1 / 3) - 1 + variance) / variance**0.5
    assert abs(score) < 4.5, f"chi-squared {chi_squared:.1f} on {freedom} degrees of freedom"
