import pytest
import torch
from scipy.stats import binom

from torchstress.core.stats import binomial_cdf
from torchstress.tasks.chance import chance_findings


def alarms(prior, accuracy, n, runs=100, guess=None):
    """The fraction of runs with a finding, for a model that knows the label with `accuracy` and else guesses."""
    generator, prior = torch.Generator().manual_seed(0), torch.tensor(prior, dtype=torch.float)
    y = prior.multinomial(runs * n, True, generator=generator).view(runs, n)
    weights = torch.ones_like(prior) if guess is None else torch.tensor(guess, dtype=torch.float)
    other = weights.multinomial(runs * n, True, generator=generator).view(runs, n)
    prediction = y.where(torch.rand(runs, n, generator=generator) < accuracy, other)
    return sum(bool(chance_findings(*run)) for run in zip(prediction, y, strict=True)) / runs


@pytest.mark.parametrize("n", [1, 8, 30, 1000])
@pytest.mark.parametrize("prior", [[1] * 10, [1, 1], [99, 1], [1] + [0] * 9, [99, 1] + [0] * 8, [1] * 1000])
def test_a_modest_model_raises_nothing_whatever_the_mix_of_classes(prior, n):
    assert alarms(prior, 0.6, n) <= 0.02


@pytest.mark.parametrize(
    ("prior", "n", "guess"),
    [([1] * 10, 50, None), ([1, 1], 200, None), ([1] * 1000, 8, None), ([9, 1], 1000, [99, 1]), ([9, 1], 100, [1, 0])],
)
def test_guessing_and_following_the_majority_are_seen(prior, n, guess):
    assert alarms(prior, 0.0, n, guess=guess) >= 0.9


def test_the_binomial_tail_is_scipys():
    for successes in range(-1, 10):
        assert binomial_cdf(successes, 8, 0.3) == pytest.approx(binom.cdf(successes, 8, 0.3))


@pytest.mark.parametrize(
    ("shift", "said"),
    [(100, "clean samples. It never answers with a class that the labels hold. With"), (1, "clean samples. With")],
)
def test_a_model_that_is_never_right_is_not_compared_with_guessing(shift, said):
    y = torch.arange(20)
    (finding,) = chance_findings(y + shift, y)
    assert said in finding.evidence
