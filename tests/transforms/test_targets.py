"""Masks, maps and boxes against torchvision, and against the images that they belong to."""

import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as tv

from tests.support.card import sealed_card
from tests.support.models import images
from torchstress import InputError, TransformChain, transforms
from torchstress.transforms import Rotation, Translation, move_boxes, move_maps, move_masks

SIZE = (30, 44)
X = images(4, 3, *SIZE)
MASKS = (images(4, 1, *SIZE, seed=1)[:, 0] * 6).long()
BOXES = torch.tensor([[5.0, 4, 20, 17], [30, 2, 43.5, 29], [0, 0, 44, 30]]).expand(4, 3, 4)
TURN, SHIFT = Rotation(34, random_sign=False), Translation(0.2, degrees=0)


@pytest.mark.parametrize(
    ("transform", "angle", "right"), [(TURN, 17, 0), (SHIFT, 0, 3), (TransformChain([TURN, SHIFT]), 17, 3)]
)
def test_targets_move_as_in_torchvision(transform, angle, right):
    def reference(target, **options):
        return tv.affine(target, -angle, [right, 0], 1.0, [0.0, 0.0], **options).as_subclass(torch.Tensor)

    geometry = transform.geometry(X, 0.5)
    assert (move_masks(MASKS, geometry) != reference(tv_tensors.Mask(MASKS), fill=255)).float().mean() < 0.002
    assert (move_maps(X, geometry, fill=0) != reference(X)).float().mean() < 0.002
    expected = reference(tv_tensors.BoundingBoxes(BOXES[0], format="XYXY", canvas_size=SIZE))
    torch.testing.assert_close(move_boxes(BOXES, geometry, SIZE)[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["rotation", "translation", "translation+blur+rotation+rotation"])
@pytest.mark.parametrize("key", [None, torch.arange(4)])
def test_targets_follow_the_image_under_the_same_draw(name, key):
    transform, level = transforms.build(name), torch.tensor([0.2, 0.5, 0.7, 0.9])
    x, boxes = torch.zeros(4, 1, *SIZE), torch.tensor([27.0, 9, 31, 13]).expand(4, 1, 4)
    x[..., 9:13, 27:31] = torch.linspace(0.7, 1, 4).view(4, 1, 1, 1)
    geometry = transform.geometry(x, level, key=key)

    def centre(mass):
        points = torch.stack(torch.meshgrid(torch.arange(SIZE[1]), torch.arange(SIZE[0]), indexing="xy")) + 0.5
        return (mass[:, None] * points).sum((2, 3)) / mass.sum((1, 2))[:, None]

    seen = centre(transform(x, level, key=key)[:, 0])
    assert (seen - centre(x[:, 0])).norm(dim=1).min() > 0.3
    torch.testing.assert_close(move_boxes(boxes, geometry, SIZE).view(4, 2, 2).mean(1), seen, atol=0.25, rtol=0)
    torch.testing.assert_close(centre(move_masks((x[:, 0] > 0).long(), geometry) == 1), seen, atol=0.75, rtol=0)


def test_nothing_moves_at_zero_or_under_other_transforms():
    assert transforms.build("fog+blur").geometry(X, 1.0) is None
    for geometry in (None, transforms.build("rotation+translation").geometry(X, 0.0)):
        assert torch.equal(move_masks(MASKS, geometry), MASKS)
        assert torch.equal(move_boxes(BOXES, geometry, SIZE), BOXES)


def test_what_leaves_the_image_has_no_area_and_what_enters_it_no_value():
    boxes = torch.tensor([[40.0, 5, 44, 9], [5, 5, 5, 20]]).expand(4, 2, 4)
    moved = move_boxes(boxes, TransformChain([Rotation(5), SHIFT]).geometry(X, 1.0), SIZE)
    assert (moved[..., 2:] - moved[..., :2]).prod(2).max() == 0
    depth = move_maps(X[:, 0], SHIFT.geometry(X, 1.0))
    assert depth[..., :6].isnan().all()
    assert torch.equal(depth[..., 6:], X[:, 0, :, :-6])
    assert move_boxes(boxes[:, :0], SHIFT.geometry(X, 1.0), SIZE).shape == (4, 0, 4)


def test_it_stays_on_the_device():
    with sealed_card() as device:
        x, level = torch.rand(4, 3, *SIZE, device=device), torch.rand(4, device=device)
        geometry = transforms.build("rotation+translation").geometry(x, level)
        assert move_masks(torch.zeros(4, *SIZE, dtype=torch.long, device=device), geometry).device == device
        assert move_boxes(torch.rand(4, 2, 4, device=device), geometry, SIZE).device == device


def test_bad_targets_are_refused():
    geometry = TURN.geometry(X, 0.5)
    with pytest.raises(InputError, match="one 3 x 3 matrix each"):
        move_masks(MASKS[:2], geometry)
    with pytest.raises(InputError, match="long"):
        move_masks(MASKS.byte(), geometry, ignore=-1)
    with pytest.raises(InputError, match=r"\[N, K, 4\]"):
        move_boxes(BOXES[0], geometry, SIZE)
