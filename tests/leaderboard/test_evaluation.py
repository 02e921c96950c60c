import copy
import errno
import os

import numpy as np
import pytest
import torch

import torchstress as ts
from tests.support import boards, shared
from tests.support.models import Calls
from torchstress.leaderboard import identity
from torchstress.leaderboard.data import load_board_data
from torchstress.leaderboard.protocols import PROTOCOLS
from torchstress.leaderboard.verification import verify
from torchstress.runtime.cost import Budget

FEW = 12


def evaluate(model, data, threat="Linf", **options):
    options = {"n_examples": FEW, "shard_size": 4, "verbose": False} | options
    return ts.robustbench_eval(model, "cifar10", threat, data=data, **options)


@pytest.fixture
def case():
    model = boards.fragile()
    return model, boards.labelled(model, FEW, side=32)


def test_the_verdicts_are_the_exact_ones_of_a_linear_model():
    model, x, y, bundle = boards.evaluated()
    weight, bias, flat = model[1].weight.detach(), model[1].bias.detach(), x.flatten(1)[:, None] / 255
    slope = weight[y][:, None] - weight
    worst = ((flat - 8 / 255 * slope.sign()).clamp(0, 1) * slope).sum(2) + bias[y][:, None] - bias
    assert torch.equal(bundle.correct_mask, (worst >= 0).all(1))
    assert bundle.clean_accuracy == 35 / 40


def test_l2_uses_its_own_ball(case, tmp_path):
    model, (x, _) = case
    top = model(x / 255).topk(2)
    near = (top.values[:, 0] - top.values[:, 1] < 15).nonzero()[:, 0]  # within reach, so the first attack suffices
    data = x[near], top.indices[near, 0]
    result = evaluate(model, data, "L2", n_examples=len(near), bundle=tmp_path / "b")
    assert (result.accuracy, result.clean_accuracy, result.eps) == (0, 1, 0.5)
    assert 0.4 < float(result.arrays["size"].max()) <= 0.5 + 1e-6
    assert verify(tmp_path / "b", model, data).passed


def test_every_form_of_the_data_gives_the_same_evidence(case, tmp_path):
    x, y = case[1]
    np.savez(tmp_path / "data.npz", x=x.permute(0, 2, 3, 1).numpy(), y=y.numpy())
    (tmp_path / "cifar-10-batches-bin").mkdir()
    rows = torch.cat([y[:, None].to(torch.uint8), x.flatten(1)], 1)
    (tmp_path / "cifar-10-batches-bin/test_batch.bin").write_bytes(rows.numpy().tobytes())
    forms = [(x * (1 / 255), y), (x.numpy(), y.tolist()), tmp_path / "data.npz", str(tmp_path), f"cifar10:{tmp_path}"]
    for data in [*forms, torch.utils.data.TensorDataset(x / 255, y)]:
        loaded = load_board_data(PROTOCOLS["cifar10/Linf"], data, None, None, None)
        assert torch.equal(loaded.clean, x)
        assert loaded.record == {"images": identity.images_hash("cifar10", x, y), "labels": identity.labels_hash(y)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: ((x / 255 - 0.5) / 0.25, y), "look normalised"),
        (lambda x, y: (x.float(), y), "0-255"),
        (lambda x, y: (x.permute(0, 2, 3, 1), y), "channels-last"),
        (lambda x, y: (x, y.repeat(2)), "24 labels for 12"),
        (lambda x, y: (x[:5], y[:5]), "the data has 5"),
        (lambda x, y: x, "no labels"),
        (lambda x, y: "nowhere.npz", "no data at"),
    ],
)
def test_bad_data_is_refused(case, change, message):
    with pytest.raises(ts.InputError, match=message):
        evaluate(case[0], change(*case[1]))


def test_confirm_reaches_the_budget_and_nothing_else_changes(case):
    model, data = case
    with pytest.raises(ts.ConfirmationRequired):
        evaluate(model, data, budget=Budget(hours=0))
    state = torch.get_rng_state()
    with torch.inference_mode():
        result = evaluate(model.train(), data, budget=Budget(hours=0), confirm=True, n_examples=4)
    assert result.violations == ["n_samples=4, expected 10000"]
    assert model.training
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    assert torch.equal(state, torch.get_rng_state())


def test_a_full_disk_and_a_truncated_shard_cost_only_their_shards(case, tmp_path, monkeypatch):
    model, data = case
    whole, fsync = evaluate(model, data), os.fsync

    def full_after_two_shards(descriptor):
        if len(list(tmp_path.rglob("*.safetensors"))) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_after_two_shards)
        with pytest.raises(ts.StoreError, match="No space left"):
            evaluate(model, data, checkpoint_dir=tmp_path)
    first, second = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    first.write_bytes(first.read_bytes()[:-9])
    written = second.stat().st_mtime_ns
    with pytest.warns(ts.TorchstressWarning, match="damaged"):
        resumed = evaluate(model, data, checkpoint_dir=tmp_path)
    assert resumed.provenance["evidence_sha256"] == whole.provenance["evidence_sha256"]
    assert second.stat().st_mtime_ns == written
    with Calls(model) as calls:
        evaluate(model, data, checkpoint_dir=tmp_path, bundle=tmp_path / "late.safetensors")
    assert len(calls.sizes) < 40  # the checks before a run, but no attack
    assert verify(tmp_path / "late.safetensors", model, data).passed


def test_checkpoints_never_answer_for_another_model_or_other_data(case, tmp_path):
    model, (x, y) = case
    other = copy.deepcopy(model)
    other[1].weight.data.neg_()
    options = {"checkpoint_dir": tmp_path, "n_examples": 4}
    assert evaluate(model, (x, y), **options).clean_accuracy == 0.75
    assert evaluate(other, (x, y), **options).clean_accuracy == 0
    assert evaluate(model, (255 - x, y), **options).clean_accuracy == 0


def test_cifar100_is_hashed_as_its_official_file():
    x, y = torch.arange(3 * 3072).view(3, 3, 32, 32).to(torch.uint8), torch.tensor([0, 49, 99])
    # Apple is a fruit (4), mountain a natural scene (10), worm an invertebrate (13).
    assert identity._as_cifar100_file(x, y)[:, :4].tolist() == [[4, 0, 0, 1], [10, 49, 0, 1], [13, 99, 0, 1]]
    assert sorted(np.ravel(identity._SUPERCLASSES)) == list(range(100))


def test_the_real_cifar10_passes_the_gate(shared_data):
    model = boards.fragile()
    x, y = shared.cifar10()
    # The least-squares classifier, negated: it is rarely right, so the whole protocol takes seconds.
    flat = x.flatten(1)[:, ::16] - 0.5
    model[1].weight.data.zero_()[:, ::16] = -torch.linalg.lstsq(flat, torch.eye(10)[y]).solution.T
    model[1].bias.data = -0.5 * model[1].weight.data.sum(1)
    result = ts.robustbench_eval(model, data=shared_data / "cifar10_test.npz", shard_size=10_000, verbose=False)
    assert result.rank().rank == ts.Leaderboard().position_of(result.accuracy) > 90


@pytest.mark.slow
def test_the_first_200_cifar10_images_match_the_reference(shared_data):
    data = shared_data / "cifar10_test.npz"
    result = ts.robustbench_eval(shared.cifar10_resnet(), data=data, n_examples=200, confirm=True)
    reference = {index for index in shared.reference("cifar10_resnet4b_eps8")["robust_indices"] if index < 200}
    found = set(result.correct_mask.nonzero()[:, 0].tolist())
    print(f"{len(found)} robust, {len(reference)} in the reference, {len(found ^ reference)} differ")
    assert len(found ^ reference) <= 2
    with pytest.raises(ts.ProtocolError) as error:
        result.rank()
    assert error.value.violations == ("n_samples=200, expected 10000",)


@pytest.mark.cuda
def test_a_bundle_from_the_gpu_verifies_on_the_cpu(case, tmp_path):
    model, data = case
    assert evaluate(model, data, device="cuda", bundle=tmp_path).provenance["device_type"] == "cuda"
    assert verify(tmp_path, model, data, device="cpu").passed


@pytest.mark.parametrize("kind", ["robustbench", "ranking", "verification", "head_to_head"])
def test_stored_results_still_open(kind, request):
    result = ts.load(request.config.rootpath / f"tests/formats/v1/vision.{kind}.safetensors")
    assert result.kind == f"vision.{kind}"
    assert str(result)
    if kind == "robustbench":
        assert result.violations == ["n_samples=40, expected 10000"]
        model, x, y = boards.linear(), *boards.labelled(boards.linear())
        assert verify(result, model, (x, y)).passed
    elif kind == "ranking":
        assert (result.snapshot_date, result.total, result.metadata["clean_accuracy"]) == ("2025-02-05", 99, 0.875)
    elif kind == "verification":
        assert result.passed
    else:
        assert [row["data_source"] for row in result.standings] == ["user", "user"]
