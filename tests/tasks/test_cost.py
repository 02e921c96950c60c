"""What scoring costs, in operators, bytes and waits, and that the quick ways give the plain ways' values."""

import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import torchstress as ts
from tests.support.card import imitated_card
from tests.support.counting import Cost, counting
from torchstress.tasks import MultiLabel, Regression, Segmentation, maps, segmentation

pytestmark = pytest.mark.filterwarnings("ignore::torchstress.TorchstressWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def operators(work):
    with counting(nn.Identity(), cost := Cost()):
        work()
    return cost.operators


@pytest.mark.parametrize("source", [(1, 1), (5, 7), (12, 9), (40, 31), (120, 144)])
def test_resizing_and_its_gradient_are_those_of_interpolate_at_each_maps_own_size(source):
    logits, y = torch.randn(3, 2, *source, requires_grad=True), torch.zeros(3, 12, 9)
    y[0, 10:], y[1, :, 4:], sizes = maps.PADDING, maps.PADDING, [(10, 9), (12, 4), (12, 9)]
    own = [functional.interpolate(row[None], size, mode="bilinear") for row, size in zip(logits, sizes, strict=True)]
    expected = torch.cat([functional.pad(row, (0, 9 - row.shape[3], 0, 12 - row.shape[2])) for row in own])
    found, pull = maps.resized(logits.contiguous(memory_format=torch.channels_last), y), torch.randn_like(expected)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(out, logits, pull) for out in (found, expected)), atol=5e-5, rtol=0
    )


@pytest.mark.parametrize("side", [16, 64])
@pytest.mark.parametrize(("task", "channels"), [(Segmentation(), 5), (Regression(), 1)])
def test_maps_are_resized_once_if_at_all_and_by_no_matrix(task, channels, side, monkeypatch):
    calls, bilinear = [], maps.bilinear
    monkeypatch.setattr(maps, "bilinear", lambda *given: calls.append(1) or bilinear(*given))
    outputs = torch.randn(2, channels, side, side, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        task.statistics(outputs, task.targets(torch.randint(5, (2, 64, 64)), 2))["loss"].sum().backward()
    assert (counter.get_total_flops(), len(calls)) == (0, side != 64)


def test_a_card_is_told_that_the_masks_fill_their_tensor_and_scores_as_a_cpu(monkeypatch):
    x, y = torch.rand(4, 3, 8, 8), torch.randint(3, (4, 8, 8))
    padded = y.clone()
    padded[0, 4:] = maps.PADDING

    def swept(masks):
        return ts.sweep(lambda x: 2 * x, x, masks, ["none"], [1], task="segmentation").statistics["pixels"]

    expected = [swept(y), swept(padded)]
    with imitated_card() as card:
        assert torch.equal(swept(padded), expected[1])
        task, logits, masks = Segmentation(), x.cuda().requires_grad_(), y.short().cuda()
        with card.no_host_traffic():
            task.statistics(logits[:, :, ::2], masks)["loss"].sum().backward()
        monkeypatch.setattr(maps, "bilinear", None)
        assert torch.equal(task.for_targets(masks).statistics(logits, masks)["pixels"].cpu(), expected[0][0, 0])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_bands_and_pieces_add_up_to_the_whole(layout, monkeypatch):
    logits, y = torch.randint(3, (3, 4, 10, 6)).float(), torch.randint(4, (3, 10, 6)).short()  # with ties
    y[0, :3] = 255
    monkeypatch.setattr(segmentation, "_BAND_ELEMENTS", 72)
    monkeypatch.setattr(maps, "_PIECE_ELEMENTS", 480)
    found = Segmentation().statistics(logits.contiguous(memory_format=layout), y)
    for row, own, pixels, loss in zip(logits, y, found["pixels"], found["loss"], strict=True):
        table = metrics.confusion_matrix(own[own != 255], row.argmax(0)[own != 255], labels=range(4))
        assert pixels.tolist() == [table.diagonal().tolist(), table.sum(0).tolist(), table.sum(1).tolist()]
        p, q = row.softmax(0).permute(1, 2, 0)[own != 255], functional.one_hot(own[own != 255].long(), 4)
        halves = (torch.xlogy(part, 2 * part / (p + q)).sum(1).mean() / 2 for part in (p, q))
        assert float(loss) == pytest.approx(float(sum(halves)), rel=1e-5)


@pytest.mark.parametrize("kind", [Segmentation, Regression])
def test_a_subclass_keeps_its_own_loss_in_the_statistics(kind):
    class Own(kind):
        def loss(self, outputs, y):
            return outputs.sum((1, 2, 3))

    outputs, y = torch.randn(2, 1, 4, 4), Own().targets(torch.ones(2, 4, 4), 2)
    assert torch.equal(Own().statistics(outputs, y)["loss"], outputs.sum((1, 2, 3)))


@pytest.mark.parametrize("dtype", [torch.int16, torch.float32])
def test_the_checksum_of_a_map_is_the_one_in_stored_results(dtype):
    y = (torch.rand(2, 30, 600) * 300).to(dtype)
    y[0, 20:], y[1, 0, 0] = maps.PADDING, torch.nan if dtype.is_floating_point else 255
    whole = y.nan_to_num(-1).view(torch.int32) if dtype.is_floating_point else y + 1
    weight = (torch.arange(30)[:, None] * 251 + torch.arange(600)) % 509 + 1
    assert torch.equal(maps.checksum(y), (whole * weight * (y != maps.PADDING)).sum((1, 2)))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_one_bad_value_makes_a_map_unusable(value):
    outputs = torch.randn(3, 2, 30, 30)
    outputs[1, 1, 17, 4] = value
    assert Segmentation().usable(outputs).tolist() == [True, False, True]


def test_many_labels_take_no_more_operators_than_few_and_agree_with_scikit_learn():
    logits, y = (torch.randn(30, 1000) * 2).round(), torch.rand(30, 1000) < 0.1
    y[0], y[:, 7], counts = True, False, torch.randint(1, 3, (3, 30))
    task, kept = MultiLabel(), y.any(0)
    for name in task.metrics:
        few, many = (
            operators(lambda n=n, name=name: task.resampled(name, {"logits": logits[:, :n]}, y[:, :n], counts))
            for n in (10, 1000)
        )
        assert many == few
    counts = torch.randint(1, 3, (40, 30))  # more than one tile
    found = task.resampled("map", {"logits": logits[:, :20]}, y[:, :20], counts)
    for draw in (0, 39):
        own = y[:, :20][:, kept[:20]], logits[:, :20][:, kept[:20]]
        assert float(found[draw]) == pytest.approx(metrics.average_precision_score(*own, sample_weight=counts[draw]))


def test_blocks_of_labels_and_of_samples_change_no_figure(monkeypatch):
    statistics, y, task = {"logits": torch.randn(50, 9)}, torch.rand(50, 9) < 0.2, MultiLabel()
    y[:, :2], counts = False, torch.randint(3, (5, 50))
    whole = [task.resampled(name, statistics, y, counts) for name in task.metrics]
    monkeypatch.setattr(ts.tasks.multilabel, "_ELEMENTS", 100)
    torch.testing.assert_close([task.resampled(name, statistics, y, counts) for name in task.metrics], whole)
