import hashlib
import io
import json
import os
import tarfile
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import torchstress as ts
from tests.support import boards
from tests.support.loopback import serving
from torchstress.leaderboard import data as board_data
from torchstress.leaderboard import identity, imagenet
from torchstress.leaderboard.board import snapshot
from torchstress.leaderboard.protocols import CORRUPTIONS, PROTOCOLS
from torchstress.leaderboard.verification import verify
from torchstress.loading.robustbench_zoo import PREPROCESSINGS


def evaluate(model, dataset, threat="corruptions", **options):
    return ts.robustbench_eval(model, dataset, threat, verbose=False, **options)


@pytest.fixture
def cifar(tmp_path):
    model = boards.fragile()
    x, y = boards.labelled(model, 8, side=32)
    return model, x, y, boards.write_cifar_c(tmp_path / "CIFAR-10-C", x, y)


@pytest.mark.parametrize(
    ("dataset", "folder", "classes"), [("cifar10", "CIFAR-10-C", 10), ("cifar100", "CIFAR-100-C", 100)]
)
def test_cifar_c_is_read_by_severity(tmp_path, dataset, folder, classes):
    model = boards.linear(side=32, classes=classes)
    x, y = boards.labelled(model, 8, side=32)
    cells = boards.write_cifar_c(tmp_path / folder, x, y)
    expected = model(cells.flatten(0, 2).permute(0, 3, 1, 2) / 255).argmax(1).view(15, 5, 8) == y
    result = evaluate(model, dataset, data=tmp_path, n_examples=6)
    assert torch.equal(result.correct_mask, expected[..., :6])
    assert 0.1 < result.accuracy == pytest.approx(float(expected[..., :6].double().mean()))
    assert result.violations == ["n_samples=6, expected 10000"]
    assert result.mce is None
    assert "glass_blur" in str(result)
    low, high = result.interval
    assert high - low > 0.2  # six images, not 450 independent samples


def test_only_the_official_files_are_ranked(cifar, tmp_path):
    model, x, y, _ = cifar
    folder = tmp_path / "CIFAR-10-C"
    checksums = {path.stem: hashlib.md5(path.read_bytes()).hexdigest() for path in folder.iterdir()}
    with boards.small_boards(x, y), mock.patch.dict(identity.CORRUPTED_FILES, cifar10=checksums):
        result = evaluate(model, "cifar10", data=(x, y), corruptions=folder)
        record = json.loads(result.rank().to_submission())
        assert (record["corruptions_acc"], record["clean_acc"]) == (f"{100 * result.accuracy:.2f}", "87.50")
        assert verify(result, model, (x, y), corruptions=folder).passed
        fog = np.load(folder / "fog.npy")
        fog[-1, 0, 0, 0] ^= 1
        np.save(folder / "fog.npy", fog)
        assert not verify(result, model, (x, y), corruptions=folder)
        with pytest.warns(ts.TorchstressWarning, match="no rank"):
            changed = evaluate(model, "cifar10", data=(x, y), corruptions=folder)
        assert changed.violations == ["data: not the official CIFAR-10-C; these differ: fog"]


def test_the_pinned_label_file_is_cifar10s(shared_data):
    file = io.BytesIO()
    np.save(file, np.tile(np.load(shared_data / "cifar10_test.npz")["y"], 5).astype(np.uint8))
    assert hashlib.md5(file.getvalue()).hexdigest() == identity.CORRUPTED_FILES["cifar10"]["labels"]


def test_damaged_cifar_c_files_are_named(cifar, tmp_path):
    model, x, y, _ = cifar
    with pytest.raises(ts.InputError, match="different labels"):
        evaluate(model, "cifar10", data=(x, y.roll(1)), corruptions=tmp_path)
    snow = tmp_path / "CIFAR-10-C/snow.npy"
    for damage in (lambda: snow.write_bytes(snow.read_bytes()[:999]), snow.unlink):
        damage()
        with pytest.raises(ts.InputError, match=r"snow\.npy"):
            evaluate(model, "cifar10", data=tmp_path)


def test_cifar_c_is_downloaded_once(cifar, tmp_path, monkeypatch):
    _, x, y, cells = cifar
    with tarfile.open(tmp_path / "c.tar", "w") as tar:
        tar.add(tmp_path / "CIFAR-10-C", "CIFAR-10-C")
    archive = (tmp_path / "c.tar").read_bytes()
    monkeypatch.setenv("TORCHSTRESS_CACHE", str(tmp_path / "cache"))
    with serving(lambda _: (200, archive, len(archive))) as (url, requested):
        monkeypatch.setitem(board_data._CIFAR_C_ARCHIVES, "CIFAR-10-C", (url, hashlib.md5(archive).hexdigest()))
        for _ in range(2):
            loaded = board_data.load_board_data(PROTOCOLS["cifar10/corruptions"], (x, y), None, None, None)
    assert len(requested) == 1
    assert torch.equal(loaded.cells["jpeg_compression", 4]().permute(0, 2, 3, 1), cells[14, 3])


def photo(path, size, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # rotated, which RobustBench does not undo
    Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(path, "JPEG", exif=exif)


def test_the_imagenet_list_is_the_pinned_one():
    ids, labels = imagenet.official_list()
    record = {"images": identity.ids_hash(ids), "labels": identity.labels_hash(labels)}
    assert (len(ids), ids[0], int(labels[0])) == (5000, "n09468604/ILSVRC2012_val_00015253.JPEG", 979)
    assert not identity.violations(PROTOCOLS["imagenet/Linf"], record, labels)
    assert identity.violations(PROTOCOLS["imagenet/Linf"], record | {"images": "of tensors"}, labels)


@pytest.mark.parametrize("name", PREPROCESSINGS)
def test_preprocessing_equals_torchvisions(tmp_path, name):
    from torchvision import transforms as t

    reference = {
        "Res256Crop224": [t.Resize(256), t.CenterCrop(224)],
        "BicubicRes256Crop224": [t.Resize(256, t.InterpolationMode.BICUBIC), t.CenterCrop(224)],
        "Crop288": [t.CenterCrop(288)],
        "Res224": [t.Resize([224, 224])],
    }[name]
    files = [tmp_path / f"{index}.JPEG" for index in range(3)]
    for seed, (file, size) in enumerate(zip(files, [(500, 375), (333, 501), (301, 161)], strict=True)):
        photo(file, size, seed)
    for index, file in enumerate(files):
        expected = t.Compose([*reference, t.PILToTensor()])(Image.open(file).convert("RGB"))
        assert torch.equal(imagenet.ListedImages(files, PREPROCESSINGS[name])[index], expected)


def test_imagenet_boards(tmp_path):
    ids, labels = imagenet.official_list()
    for seed, name in enumerate(ids[:2]):
        photo(tmp_path / "val" / name, (300, 260), seed)
        photo(tmp_path / f"{seed}.JPEG", (224, 224), 10 + seed)
    # The model knows the first image only, and it is swapped for the second from severity 3 on.
    for corruption in CORRUPTIONS:
        for severity in range(1, 6):
            for index, name in enumerate(ids[:2]):
                (path := tmp_path / "ImageNet-C" / corruption / str(severity) / name).parent.mkdir(parents=True)
                os.link(tmp_path / f"{int(index or severity > 2)}.JPEG", path)
    first, second = (
        torch.from_numpy(np.array(Image.open(tmp_path / f"{i}.JPEG"))).permute(2, 0, 1) / 255 for i in "01"
    )
    model = nn.Sequential(nn.AvgPool2d(28), nn.Flatten(), nn.Linear(192, 1000))
    with torch.no_grad():
        a, b = model[:2](torch.stack([first, second]))
        model[2].weight.zero_()[labels[0]] = a - b
        # So narrow a margin that a second crop would lose it.
        model[2].bias.fill_(-100)[[int(labels[0]), 0]] = torch.stack([1e-2 - a @ (a - b), torch.tensor(0.0)])
    result = evaluate(model, "imagenet", data=tmp_path, n_examples=2, preprocessing="BicubicRes256Crop224")
    assert result.accuracy_by_corruption["fog"].tolist() == [0.5, 0.5, 0, 0, 0]
    assert result.mce == pytest.approx(np.mean([0.8 / error for error in snapshot()["alexnet_errors"].values()]))
    assert result.metadata["data"]["preprocessing"]["interpolation"] == "bicubic"

    attacked = evaluate(model, "imagenet", "Linf", data=tmp_path / "val", n_examples=2, bundle=tmp_path / "bundle")
    assert (attacked.eps, attacked.arrays["label"].tolist()) == (4 / 255, labels[:2].tolist())
    assert verify(tmp_path / "bundle", model, tmp_path).passed
    with pytest.raises(ts.InputError, match="4,998 of the 5,000 images"):
        evaluate(model, "imagenet", "Linf", data=tmp_path)
