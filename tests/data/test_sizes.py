"""Images of several sizes give, in the caller's order, what each gives by itself."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset

import torchstress as ts
from torchstress.core.errors import InputError
from torchstress.data.sizes import any_size_samples
from torchstress.runtime.engine import Engine

pytestmark = pytest.mark.filterwarnings("ignore::torchstress.core.errors.TorchstressWarning")
SIZES = [(8, 12), (10, 10), (12, 8), (10, 10), (10, 10), (8, 12), (9, 14)]


class Items(Dataset):
    def __init__(self, images, labels):
        self.images, self.labels, self.reads = images, labels, 0

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        self.reads += 1
        return self.images[index], self.labels[index]


@pytest.fixture
def setup():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 5, False))
    images = [torch.rand(3, *size) * torch.rand(3, 1, 1) for size in SIZES]
    return model, images, torch.cat([model(image[None]).argmax(1) for image in images])


def swept(model, x, y=None, **options):
    return ts.sweep(model, x, y, ["noise", "fog"], [0, 1], verbose=False, **options)


def test_each_image_gives_what_it_gives_alone_in_any_container(setup):
    model, images, y = setup
    alone = torch.cat([swept(model, image[None], y[[i]]).arrays["loss"] for i, image in enumerate(images)], 2)
    data = Items(images, y)
    results = [
        swept(model, images, y),
        swept(model, data, shard_size=2),
        swept(model, DataLoader(data, batch_size=3, shuffle=True)),
        swept(model, images, "predicted"),
    ]
    for result in results:
        torch.testing.assert_close(result.arrays["loss"], alone)
        assert torch.equal(result.labels, y)
    assert len({result.provenance["data_fingerprint"] for result in results}) == 1


@pytest.mark.parametrize("shard_size", [None, 1])
def test_the_gallery_shows_the_samples_that_it_names(setup, shard_size):
    model, images, y = setup
    result = swept(model, images, y, attack="pgd", eps=0.5, shard_size=shard_size)
    pairs = zip(result.metadata["examples"], result.arrays["example_images"], strict=True)
    usual = [(sample, pair) for (*_, sample), pair in pairs if SIZES[sample] == (10, 10)]
    assert usual
    for sample, pair in usual:
        assert torch.equal(pair[0], (images[sample] * 255).round().byte())


@pytest.mark.parametrize(("size", "inside"), [((4, 6), (4, 6)), ((20, 40), (5, 10))])
def test_the_gallery_frames_a_failure_of_a_rare_size(size, inside):
    def model(x):  # wrong once an image's mean is below 0.5
        return torch.stack([x.mean((1, 2, 3)), torch.full((len(x),), 0.5)], 1)

    images = [torch.zeros(3, 10, 10), torch.full((3, *size), 0.6), torch.zeros(3, 10, 10)]
    result = ts.sweep(model, images, [1, 0, 1], ["lowlight"], [0, 1], verbose=False)
    (example,) = result.examples()
    assert (example.source, example.clean.shape) == ("sample 1", (3, 10, 10))
    rows, columns = (example.clean[0] == 153).nonzero().T
    assert (len(rows.unique()), len(columns.unique())) == inside
    assert example.clean.unique().tolist() == [153, 255]


def test_the_curve_the_worst_case_the_monitor_and_resuming(setup, tmp_path):
    model, images, y = setup
    radii = [ts.robustness_curve(model, x[None], y[[i]], eps=[0.3], attack="pgd").radius for i, x in enumerate(images)]
    together = ts.robustness_curve(model, images, y, eps=[0.3], attack="pgd").radius
    torch.testing.assert_close(together, torch.cat(radii), atol=0.02, rtol=0)
    assert ts.worst_case(model, images, y, ["fog"], steps=2).arrays["clean_correct"].all()
    first = swept(model, images, y, checkpoint_dir=tmp_path)
    next(tmp_path.rglob("*.safetensors")).unlink()
    assert torch.equal(swept(model, images, y, checkpoint_dir=tmp_path).arrays["loss"], first.arrays["loss"])
    figures = ts.training.RobustnessMonitor(images, y, ["noise"], 1.0)(model)
    assert figures["robustness/noise"] == pytest.approx(float(first.accuracy[0, 1]))


def test_stated_sizes_spare_the_reading_and_show_a_rare_one():
    images = [torch.zeros(3, 4, 5 if index == 1 else 4) for index in range(40)]
    data = Items(images, torch.zeros(40, dtype=torch.long))
    with pytest.raises(InputError, match="attribute `sizes`"):
        any_size_samples(data).head(40)
    data.sizes, data.reads = [tuple(image.shape[1:]) for image in images], 0
    samples = any_size_samples(Subset(data, range(1, 40)))
    assert (data.reads, samples.places[-1], samples.spans(64)) == (1, 0, [range(38), range(38, 39)])


def test_a_large_model_is_measured_once_for_similar_sizes():
    model, calls = nn.Sequential(nn.AdaptiveAvgPool2d(20), nn.Flatten(), nn.Linear(1200, 1000)), []
    model.register_forward_hook(lambda _, given, __: calls.append(len(given[0])))
    with Engine(model) as engine:
        for size in SIZES:
            engine.outputs(torch.rand(1, 3, *size))
    assert calls == [2, 4] + [1] * len(SIZES)
