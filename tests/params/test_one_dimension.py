"""Thresholds, ablation and the response matrix, against closed forms."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import torchstress as ts
from torchstress.params import (
    compositional_test,
    find_adversarial_threshold,
    probe_response_matrix,
    sensitivity_profile,
)


def thresholds(start, evaluate, **options):
    return {found.direction: found for found in find_adversarial_threshold([start], 0, ["a"], evaluate, **options)}


@given(st.floats(1e-9, 1e9), st.sampled_from([-1, 1]), st.floats(0.01, 0.9))
def test_thresholds_keep_the_sign_at_any_magnitude(size, sign, share):
    start = sign * size
    found = thresholds(start, lambda p: (0.0, {"still": 1.0, "moving": p[0]}), tolerance=share * size)
    assert found["increase"].threshold_value == pytest.approx(start * (1 + share), rel=1.1e-3, abs=0)
    assert found["decrease"].threshold_ratio == pytest.approx(1 - share, rel=1.1e-3)
    assert {(result.target_flipped, result.base_value) for result in found.values()} == {("moving", start)}


def test_a_zero_is_moved_by_adding():
    found = thresholds(0.0, lambda p: (0.0, {"t": p[0] if p[0] > 0 else p[0] / 10}))
    assert found["increase"].threshold_value == pytest.approx(0.5, rel=3e-3)
    assert found["decrease"].threshold_value == pytest.approx(-5, rel=3e-3)
    assert found["increase"].base_value == 0
    assert math.isnan(found["increase"].threshold_ratio)


def test_the_first_break_is_found_though_the_error_recovers_and_the_scan_ends_at_1000():
    found = thresholds(1.0, lambda p: float(3 < p[0] < 5 or p[0] > 400 or p[0] < 1 / 1100))
    assert list(found) == ["increase"]
    assert found["increase"].threshold_value == pytest.approx(3, rel=1.1e-3)
    assert found["increase"].target_flipped == "MAE"


@pytest.mark.parametrize("failure", [(0.0, {"t": math.nan}), (math.nan, {"t": 0.0}), (0.0, {}), (0.0, {"t": math.inf})])
def test_nan_is_a_threshold(failure):
    with pytest.warns(ts.TorchstressWarning, match="non-finite-threshold"):
        found = thresholds(1.0, lambda p: failure if p[0] > 2 else (0.0, {"t": 0.0}))
    assert list(found) == ["increase"]
    assert found["increase"].non_finite
    assert found["increase"].threshold_value == pytest.approx(2, rel=1.1e-3)


def test_a_target_that_is_nan_from_the_start_is_reported():
    with pytest.warns(ts.TorchstressWarning, match="error of broken is not finite"):
        found = thresholds(1.0, lambda p: (0.0, {"broken": math.nan, "t": p[0]}))
    assert found["increase"].target_flipped == "t"


def test_ablation_ranks_by_the_rise_and_puts_nan_first():
    def evaluate(p):
        return math.nan if p[3] == 1e6 else float((p[:3] == 1e6) @ np.array([1.0, -1.0, 4.0]) + 2), {}

    with pytest.warns(ts.TorchstressWarning, match="when d is switched off"):
        profile = sensitivity_profile([1, -2, 0, 1], list("abcd"), evaluate)
    assert [(r.dim_name, r.importance_rank) for r in profile] == [("d", 1), ("c", 2), ("a", 3), ("b", 4)]
    assert [(r.mae_with, r.mae_without, r.delta_mae) for r in profile[1:]] == [(2, 6, 4), (2, 3, 1), (2, 1, -1)]


def test_the_response_matrix_is_not_clipped():
    start = np.array([-3.0, 1e-5, 0.0, 9e5])
    with pytest.warns(ts.TorchstressWarning, match="so c did not move"):
        matrix = probe_response_matrix(start, list("abcd"), lambda p: (p.sum(), {}))
    np.testing.assert_allclose(matrix, np.abs(start)[:, None] * np.expm1(2 * np.linspace(0, 1, 11)), atol=1e-9)
    assert not matrix[:, 0].any()


def test_nan_stays_in_the_response_matrix():
    with pytest.warns(ts.TorchstressWarning, match="when a is scaled"):
        matrix = probe_response_matrix([1, 1], ["a", "b"], lambda p: math.nan if p[0] > 5 else p[1], n_intensities=3)
    assert np.isnan(matrix).tolist() == [[False, False, True], [False] * 3]


def test_composition_finds_dimensions_that_help_only_together():
    def evaluate(p):
        on = p < 1e6
        return 10.0 - on[0] - 2 * on[4] - 5 * (on[1] and on[2]) + 0.5 * on[3], {}

    names = ["Size", "Complexity", "Halstead", "OO", "Process"]
    result = compositional_test(
        start_dim=0, candidate_dims=[1, 2, 3, 4], dim_names=names, evaluate_fn=evaluate, n_grid=2, n_random=2
    )
    assert result.order_names == ["Size", "Process", "Complexity", "Halstead", "OO"]
    assert result.mae_sequence == [9, 7, 7, 2, 2.5]
    assert [int((values < 1e6).sum()) for values in result.arrays["params"]] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("start", "mae", "message"),
    [([1.0], 0.0, "one number per dimension"), ([1, math.nan], 0.0, "finite"), ([1, 1], math.nan, "before any")],
)
def test_a_bad_start_is_refused(start, mae, message):
    with pytest.raises(ts.InputError, match=message):
        sensitivity_profile(start, ["a", "b"], lambda p: (mae, {}))
