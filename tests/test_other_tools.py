"""Programs written for VisProbe, structural-fuzzing and eris-ketos run with only their imports changed."""

import numpy as np
import pytest

from tests.support import boards
from torchstress import (
    CompositionalExperiment,
    CompositionalResults,
    LeaderboardComparison,
    RobustBenchClient,
    get_standard_perturbations,
    validate_protocol,
)
from torchstress.audio import (
    AcousticTransform,
    CodaSemanticDistance,
    DecoderRobustnessIndex,
    TransformChain,
    make_acoustic_transform_suite,
)
from torchstress.leaderboard import ProtocolError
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
