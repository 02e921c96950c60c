"""Programs written for VisProbe, structural-fuzzing and eris-ketos run with only their imports changed.

Those for robustrllib are in rl/test_real_tasks.py and rl/shifts/, and those for the Adversarial Robustness Toolbox in
security/test_art.py.
"""

import numpy as np
import pytest

from tests.support import boards, manual_files
from torchstress import (
    CompositionalExperiment,
    CompositionalResults,
    LeaderboardComparison,
    RobustBenchClient,
    get_standard_perturbations,
    robustbench_eval,
    validate_protocol,
)
from torchstress.audio import (
    CODA_FEATURE_WEIGHTS,
    AcousticTransform,
    CodaSemanticDistance,
    DecoderRobustnessIndex,
    TransformChain,
    make_acoustic_transform_suite,
)
from torchstress.leaderboard import ProtocolError
from torchstress.params import probe_response_matrix
from torchstress.params.compositional import compositional_test
from torchstress.params.pipeline import StructuralFuzzReport, run_campaign


def test_a_rank_and_a_sweep_in_visprobes_words(tmp_path):
    model, x, y, evaluation = boards.evaluated()
    results = CompositionalResults()
    results.add_result("mine", "none", 0.0, evaluation)
    with boards.small_boards(x, y):
        assert validate_protocol(evaluation, "cifar10", "Linf") is None
        comparison = results.compare_to_leaderboard("mine", "cifar10", "Linf")
    client = RobustBenchClient("cifar10", "Linf")
    assert isinstance(comparison, LeaderboardComparison)
    assert (comparison.model_name, comparison.rank, comparison.total) == (
        "mine",
        client.rank(evaluation.accuracy),
        len(client),
    )
    assert (list(comparison.neighbors_above), list(comparison.neighbors_below)) == client.neighbors(
        comparison.robust_acc
    )
    assert (comparison.eps, comparison.snapshot_date) == (client.eps, client.snapshot_date)
    swept = CompositionalExperiment(
        models={"mine": model},
        images=x / 255,
        labels=y,
        env_strategies=get_standard_perturbations(),
        attack="pgd",
        severities=[0.0, 1.0],
        eps_fn=lambda s: s * 8 / 255,
        checkpoint_dir=str(tmp_path / "checkpoints"),
    ).run()
    swept.save(str(tmp_path / "results"))
    with pytest.raises(ProtocolError, match="attack='pgd', expected 'autoattack-standard'"):
        validate_protocol(
            CompositionalResults.load(str(tmp_path / "results")).get_result("mine", "blur", 1), "cifar10", "Linf"
        )


def test_visprobes_rank_takes_the_official_data_by_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = CompositionalResults()
    with manual_files.downloads(10):
        results.add_result(
            "mine", "none", 0.0, robustbench_eval(manual_files.classifier(), "cifar10", "Linf", confirm=True)
        )
        comparison = results.compare_to_leaderboard("mine", "cifar10", "Linf")
    assert comparison.robust_acc == 0
    assert comparison.neighbors_above[-1]["name"] in str(comparison)


def test_visprobes_sweep_under_apgd_follows_its_eps_and_resumes(tmp_path):
    x, y = manual_files.pictures()
    experiment = CompositionalExperiment(
        models={"mine": manual_files.classifier()},
        images=x / 255,
        labels=y,
        env_strategies=get_standard_perturbations(),
        attack="autoattack-apgd-ce",
        severities=[0.0, 0.25],
        eps_fn=lambda s: s * 8 / 255,
        checkpoint_dir=str(tmp_path),
    )
    # The right cell leads by 2/255, which an eps above 1/255 overturns.
    for results in (experiment.run(), experiment.run(confirm=True)):
        assert [results.get_result("mine", "brightness", s).accuracy for s in (0.0, 0.25)] == [1, 0]


def test_a_clients_neighbours_leave_out_a_tie():
    client = RobustBenchClient("cifar10", "L2")
    first = client.top_k(6)
    assert client.rank(first[3]["robust_acc"]) == first[3]["rank"] == 4
    assert client.neighbors(first[3]["robust_acc"], k=2) == (first[1:3], first[4:])


def test_a_campaign_in_structural_fuzzings_words():
    names = ["rain", "wind", "sun"]

    def score(params):
        misses = dict(zip(names, 1 / params - [1, 2, 8], strict=True))
        return float(np.abs(list(misses.values())).mean()), misses

    built = compositional_test(
        start_dim=0, candidate_dims=[1, 2], dim_names=names, evaluate_fn=score, n_grid=20, n_random=50
    )
    assert built.order_names == ["rain", "sun", "wind"]
    assert built.mae_sequence[0] == pytest.approx(10 / 3, abs=0.1)
    report = run_campaign(
        dim_names=names,
        evaluate_fn=score,
        max_subset_dims=2,
        n_mri_perturbations=9,
        adversarial_tolerance=0.5,
        n_random=50,
    )
    assert isinstance(report, StructuralFuzzReport)
    assert report.best.dim_names == ("wind", "sun")
    moved = probe_response_matrix(np.array([1, 1 / 2, 1 / 8]), names, score, n_intensities=2, scale=np.log(2))
    np.testing.assert_allclose(moved, np.outer([1, 2, 8], [0, 1 / 6]), atol=1e-9)


def test_a_decoders_index_in_eris_ketos_words():
    class Decoder:
        def classify(self, signal, sr):
            return "loud" if np.abs(signal).max() > 0.5 else "soft"

    halve = AcousticTransform(name="halve", fn=lambda signal, sr, a: signal * (1 - a / 2), is_invariant=False)
    clips, suite = [np.full(400, 0.8), np.full(400, 0.1)], [*make_acoustic_transform_suite()[1:2], halve]
    chains = TransformChain.generate_chains(transforms=suite, max_length=3, intensities=[0.3, 1.0], n_chains=4, seed=42)
    assert [chain(clips[0], 8000).shape for chain in chains] == [(400,)] * 4
    np.testing.assert_allclose(halve.at_intensity(1)(clips[0], 8000), 0.4)
    index = DecoderRobustnessIndex(suite)
    result = index.measure(Decoder(), clips, ["loud", "soft"], sr=8000)
    assert result.dri_invariant == 0 < result.dri_stress
    assert index.find_adversarial_threshold(Decoder(), clips[0], 8000, halve) == pytest.approx(0.75, abs=0.011)
    assert index.intensity_sweep(Decoder(), clips, 8000, halve, n_points=2) == [(0, 0), (1, 0.375)]
    assert CodaSemanticDistance().distance("loud", "soft") == 0.75
    assert index.measure_single_transform(Decoder(), clips, 8000, halve, 1.0).mean_omega == 0.375


def test_transforms_and_distances_in_eris_ketos_words():
    add_rate = AcousticTransform("rate", lambda signal, sr, a: signal + a * sr / 32000, (0.0, 0.5))
    double = AcousticTransform("double", lambda signal, sr, a: signal * (1 + a))
    np.testing.assert_allclose(add_rate(np.zeros(8)), 0.5)
    chain = TransformChain([(add_rate, 0.2), (double, 1.0)])
    assert chain.name == "rate@0.2 -> double@1.0"
    np.testing.assert_allclose(chain(np.zeros(8)), 0.4, rtol=1e-6)
    assert [transform.is_invariant for transform in make_acoustic_transform_suite()] == [True] * 4 + [False] * 5
    plain = dict.fromkeys(CODA_FEATURE_WEIGHTS, 0)
    codas = CodaSemanticDistance(coda_features={"plain": plain, "ornate": plain | {"ornamentation": 1}})
    assert codas.distance("plain", " Plain") == 0
    assert codas.distance("plain", "ornate") == pytest.approx(0.54, abs=0.005)
