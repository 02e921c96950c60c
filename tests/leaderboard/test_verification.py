import pytest
import torch

import torchstress as ts
from tests.support import boards
from torchstress.leaderboard import gate
from torchstress.leaderboard.verification import verify


@pytest.fixture
def run():
    model, x, y, bundle = boards.evaluated()
    with boards.small_boards(x, y):
        yield model, x, y, bundle


def failures(model, x, y, bundle, **options):
    verification = verify(bundle, model, (x, y), **options)
    assert not verification
    assert verification.verdict()[0].startswith("Not verified")
    return "\n".join(verification.failures)


def forge(bundle, rows):
    """Turn broken samples into survivors, leaving no inconsistency behind."""
    arrays = bundle.arrays
    broken = (arrays["unattacked_correct"] & ~arrays["correct"]).nonzero()[:, 0]
    arrays["correct"][rows], arrays["unattacked_correct"][rows] = True, True
    arrays["prediction"][rows] = arrays["unattacked_prediction"][rows] = arrays["label"][rows]
    arrays[gate.EXAMPLES] = arrays[gate.EXAMPLES][~torch.isin(broken, rows)]
    for total, name in (("accuracy", "correct"), ("clean_accuracy", "unattacked_correct")):
        bundle.metadata[total] = int(arrays[name].sum()) / len(arrays[name])
    bundle.provenance["evidence_sha256"] = gate.seal(bundle)


def test_an_honest_bundle_passes_in_under_two_passes_per_sample(run, tmp_path):
    model, x, y, bundle = run
    verification = verify(bundle.save(tmp_path / "bundle.safetensors"), model, (x.double() / 255, y), batch_size=7)
    assert verification.passed
    assert not verification.violations
    assert boards.N < verification.metadata["forward_passes"] < 2 * boards.N
    assert "cannot show that no stronger attack exists, or that the robust samples were attacked" in str(verification)


def test_an_edited_accuracy(run):
    run[3].metadata["accuracy"] = 0.9
    assert "accuracy=0.9, but the predictions give" in failures(*run)


def test_one_changed_pixel(run):
    run[1][17, 0, 0, 0] ^= 1
    assert "other images: 1, the first at index 17" in failures(*run)


def test_reordered_data(run):
    model, x, y, bundle = run
    assert "images out of order" in failures(model, x.flip(0), y.flip(0), bundle)


def test_other_weights(run):
    run[0][1].bias.data[0] += 1e-3
    assert failures(*run).startswith("The model has the recorded weights: no")


@pytest.mark.parametrize("value", [lambda pixel: pixel + (8.1 if pixel < 0.5 else -8.1) / 255, lambda _: torch.nan])
def test_an_example_outside_the_ball(run, value):
    _, x, _, bundle = run
    first = int((bundle.arrays["unattacked_correct"] & ~bundle.correct_mask).nonzero()[0])
    bundle.arrays[gate.EXAMPLES][0, 0, 0, 0] = value(x[first, 0, 0, 0] / 255)
    assert failures(*run) == f"Every example lies in the ball: no (outside: 1, the first at index {first})"


def test_an_example_that_does_not_fool_or_is_missing(run):
    _, x, _, bundle = run
    examples = bundle.arrays[gate.EXAMPLES]
    examples[0] = x[bundle.arrays["unattacked_correct"] & ~bundle.correct_mask][0] / 255
    assert failures(*run).startswith("Every example fools the model: no (contradicted: 1,")
    bundle.arrays[gate.EXAMPLES] = examples[1:]
    assert "samples are fooled, but the examples are" in failures(*run)


def test_a_survivor_that_is_misclassified(run):
    forge(run[3], torch.tensor([8]))
    assert failures(*run) == "Every robust sample is classified correctly: no (contradicted: 1, the first at index 8)"


def test_only_another_attack_shows_that_survivors_were_never_attacked(tmp_path):
    model = boards.fragile()
    x, y = boards.labelled(model, 8, side=32)
    ts.robustbench_eval(model, data=(x, y), n_examples=8, bundle=tmp_path, verbose=False)
    forge(bundle := ts.load(tmp_path), torch.arange(1, 8))
    assert verify(bundle, model, (x, y)).passed
    assert "5 of 5 fooled, more than" in failures(model, x, y, bundle, reattack=5)


def test_what_is_no_bundle_is_refused(run):
    model, x, y, bundle = run
    with pytest.raises(ts.InputError, match="no evidence to replay"):
        verify(ts.sweep(model, x, y, ["noise"], [1]), model, (x, y))
    with pytest.raises(ts.InputError, match="40 samples are asked for, but the data has 39"):
        verify(bundle, model, (x[1:], y[1:]))
    del bundle.arrays[gate.EXAMPLES]
    with pytest.raises(ts.InputError, match="no adversarial examples"):
        verify(bundle, model, (x, y))


def test_examples_that_fool_only_within_rounding_are_not_believed(run):
    model, x, y, bundle = run
    arrays = bundle.arrays
    arrays[gate.EXAMPLES] = x[arrays["unattacked_correct"] & ~arrays["correct"]] / 255
    assert "as claimed only by rounding" in failures(lambda rows: model(rows) + 1e5, x, y, bundle)
