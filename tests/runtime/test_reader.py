"""How often each image is decoded, and that keeping it changes no figure."""

import io
import os
import random
import threading
from collections import Counter

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch.utils import data

import torchstress as ts
from tests.support.models import images, small_cnn
from torchstress import cli
from torchstress.loading import ImageFolder, Preprocess
from torchstress.loading import images as image_reading
from torchstress.runtime import spool, threads

pytestmark = pytest.mark.filterwarnings("ignore::torchstress.TorchstressWarning")
N, GRID = 40, {"env_strategies": ["noise"], "severities": [0, 1], "attack": "none"}
MODELS = {name: small_cnn(seed=seed) for seed, name in enumerate("abc")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for index, image in enumerate(images(N, 3, 30, 40)):
        (root / str(index % 10)).mkdir(exist_ok=True)
        Image.fromarray((image * 255).byte().permute(1, 2, 0).numpy()).save(root / str(index % 10) / f"{index}.jpg")
    return root


@pytest.fixture
def decodes(monkeypatch):
    """The content of each file that was decoded."""
    seen, decode = [], image_reading.decode
    monkeypatch.setattr(image_reading, "decode", lambda content, bands: seen.append(content) or decode(content, bands))
    return seen


def times(decodes):
    return sorted(Counter(decodes).values())


def assert_as_alone(results, data_of, **options):
    for name, sweep in results.sweeps.items():
        alone = ts.sweep(MODELS[name], data_of(name), transforms=["noise"], intensities=[0, 1], **options)
        assert torch.equal(sweep.arrays["loss"], alone.arrays["loss"])
        assert sweep.provenance["data_fingerprint"] == alone.provenance["data_fingerprint"]


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("shard_size", [None, 7])
def test_models_share_one_decoding_with_the_checks_and_the_timing(folder, decodes, labelled, shard_size):
    photos = ts.loading.load_data(folder, Preprocess(16, 12), labelled=labelled)
    results = ts.CompositionalExperiment(MODELS, photos, shard_size=shard_size, **GRID).run()
    assert times(decodes) == [1] * N
    assert_as_alone(results, lambda name: photos, shard_size=shard_size)


@pytest.mark.parametrize("task", ["classification", "embedding"])
def test_a_sweep_without_labels_decodes_once(folder, decodes, task):
    photos = ts.loading.load_data(folder, Preprocess(16, 12), labelled=False)
    result = ts.sweep(MODELS["a"], photos, transforms=["noise"], task=task, shard_size=16, verbose=True)
    assert times(decodes) == [1] * N
    if task == "classification":
        x = torch.stack([photos[index] for index in range(N)]) / 255
        assert torch.equal(result.arrays["label"], MODELS["a"](x).argmax(1))


def test_the_budget_stops_a_sweep_without_labels_before_it_has_read_them(folder, decodes):
    photos = ts.loading.load_data(folder, Preprocess(16, 12), labelled=False)
    with pytest.raises(ts.ConfirmationRequired):
        ts.sweep(MODELS["a"], photos, budget=ts.Budget(hours=0))
    assert len(decodes) < N


def test_models_of_other_sizes_share_the_decoding(folder, decodes):
    sizes = {"a": Preprocess(16, 12), "b": Preprocess(20, 14, "bicubic"), "c": Preprocess((12, 12))}
    photos = {name: ImageFolder(folder, size) for name, size in sizes.items()}
    decodes.clear()  # each has looked at its first image
    results = ts.CompositionalExperiment(MODELS, photos, shard_size=16, **GRID).run()
    assert times(decodes) == [1] * (N - 1)
    assert_as_alone(results, photos.get, shard_size=16)


def test_checkpoints_on_the_command_line_share_it(folder, decodes, tmp_path):
    for name, model in MODELS.items():
        torch.save(model.state_dict(), tmp_path / f"{name}.pt")
    (tmp_path / "net.py").write_text("from tests.support.models import small_cnn as build")
    files = [tmp_path / f"{name}.pt" for name in MODELS]
    words = ["compare", *files, "--model", f"{tmp_path}/net.py:build", "--data", folder, "--resize", 12]
    assert cli.main([*map(str, words), "--attack", "none"]) == 0
    assert times(decodes) == [1] * (N - 1) + [3]


def test_a_resumed_experiment_decodes_once_and_computes_only_what_is_missing(folder, decodes, tmp_path):
    experiment = ts.CompositionalExperiment(
        MODELS, ImageFolder(folder, Preprocess(16, 12)), checkpoint_dir=tmp_path, shard_size=8, **GRID
    )
    whole, shards = experiment.run(), sorted(tmp_path.glob("*/*.safetensors"))
    for shard in shards[::4]:
        shard.unlink()
    kept = {shard: shard.stat().st_mtime_ns for shard in shards if shard.exists()}
    decodes.clear()
    resumed = experiment.run()
    assert times(decodes) == [1] * (N - 1)
    assert {shard: shard.stat().st_mtime_ns for shard in kept} == kept
    for name in MODELS:
        torch.testing.assert_close(resumed.sweeps[name].arrays, whole.sweeps[name].arrays, rtol=0, atol=0)


@pytest.mark.parametrize("free", [0, 4 * 10 * (3 * 12 * 12 + 8)])
def test_what_has_no_room_is_decoded_again(folder, decodes, monkeypatch, free):
    monkeypatch.setattr(spool.shutil, "disk_usage", lambda _: type("Usage", (), {"free": free}))
    photos = ImageFolder(folder, Preprocess(16, 12))
    results = ts.CompositionalExperiment(MODELS, photos, verbose=False, **GRID).run(confirm=True)
    assert times(decodes).count(1) == (10 if free else 1)
    assert_as_alone(results, lambda name: photos)


class Own(data.Dataset):
    def __init__(self, draw=lambda: 0):
        self.x, self.draw, self.reads = images(N), draw, []

    def __len__(self):
        return N

    def __getitem__(self, index):
        self.reads.append(index)
        return self.x[index] * (1 - self.draw() / 2), index % 10


def test_a_users_data_set_is_read_no_more_for_three_models_than_for_one():
    one, three = Own(), Own()
    ts.CompositionalExperiment({"a": MODELS["a"]}, one, verbose=False, **GRID).run(confirm=True)
    ts.CompositionalExperiment(MODELS, three, verbose=False, **GRID).run(confirm=True)
    assert len(three.reads) == len(one.reads)


@pytest.mark.parametrize("draw", [random.random, np.random.random, lambda: float(torch.rand(1))])
def test_samples_with_random_draws_are_not_kept(draw):
    results = ts.CompositionalExperiment(MODELS, Own(draw), shard_size=16, **GRID).run()
    assert_as_alone(results, lambda name: Own(draw), shard_size=16)


def test_a_data_set_that_has_changed_is_read_anew():
    own = Own()
    experiment = ts.CompositionalExperiment(MODELS, own, **GRID)
    experiment.run()
    own.x = own.x.flip(3)
    assert_as_alone(experiment.run(), lambda name: own)


@pytest.mark.parametrize(("cores", "processes", "expected"), [(32, 1, 32), (32, 8, 4), (2, 4, 1)])
def test_the_processes_of_a_machine_share_its_cores(monkeypatch, cores, processes, expected):
    monkeypatch.setattr(threads, "_machine_cores", lambda: cores)
    monkeypatch.setitem(os.environ, "LOCAL_WORLD_SIZE", str(processes))
    barrier = threading.Barrier(expected)
    names = threads.in_threads(lambda _: (barrier.wait(30), threading.get_ident())[1], range(64))
    assert len(set(names)) == expected


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("size", [(53, 37), (32, 45), (32, 32)])
def test_a_jpeg_has_the_pixels_of_torchvisions_pillow_pipeline(mode, size):
    file, steps = io.BytesIO(), torchvision.transforms
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)).convert(mode).save(file, "JPEG")
    theirs = steps.Compose([steps.Resize(32), steps.CenterCrop(28), steps.PILToTensor()])
    ours = image_reading.read_image(file.getvalue(), Preprocess(32, 28))
    assert torch.equal(ours, theirs(Image.open(file).convert("RGB")))
