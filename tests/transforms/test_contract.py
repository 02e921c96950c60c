import pytest
import torch

from tests.support.card import sealed_card
from tests.support.models import images
from torchstress import InputError, transforms
from torchstress.testing import check_transform

NAMES = [*transforms.get_all_perturbations(), "fog+blur+noise"]


@pytest.mark.parametrize("name", NAMES)
def test_keeps_the_contract(name):
    check_transform(transforms.build(name))


@pytest.mark.parametrize("name", NAMES)
def test_stays_on_the_device_forward_and_backward(name):
    transform = transforms.build(name)
    with sealed_card(transform) as device:
        x = torch.rand(4, 3, 12, 20, device=device, requires_grad=True)
        level = torch.rand(4, device=device, requires_grad=True)
        out = transform(x, level)
        gradients = torch.autograd.grad(out.sum(), [x, level])
        assert [tensor.device for tensor in (out, *gradients)] == [device] * 3
        assert transform(x, 0.5).device == device


@pytest.mark.parametrize("name", NAMES)
def test_gradient_in_intensity_matches_finite_differences(name):
    transform, x = transforms.build(name), (0.3 + 0.4 * images(3)).double()
    level = torch.tensor([0.07, 0.43, 0.87], dtype=torch.float64, requires_grad=True)
    weights = images(3, seed=1).double() - 0.5
    assert torch.autograd.gradcheck(lambda s: (transform(x, s) * weights).sum((1, 2, 3)), level, eps=1e-7, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_autocast_changes_nothing(name):
    transform, x = transforms.build(name), images(3)
    with torch.autocast("cpu"):
        under_autocast = transform(x, 0.6)
    assert torch.equal(under_autocast, transform(x, 0.6))


@pytest.mark.cuda
@pytest.mark.parametrize("name", NAMES)
def test_cpu_and_gpu_agree(name):
    transform, x, level = transforms.build(name), images(8, height=24), torch.linspace(0, 1, 8)
    torch.testing.assert_close(transform(x.cuda(), level.cuda()).cpu(), transform(x, level), atol=2e-3, rtol=0)
    check_transform(transform, x.cuda())


@pytest.mark.parametrize(
    ("x", "intensity", "message"),
    [
        (images(2).permute(0, 2, 3, 1), 0.5, "channels first"),
        (images(2).mul(255).byte(), 0.5, "floating-point"),
        (images(2), 1.5, "from 0 to 1"),
        (images(2), float("nan"), "from 0 to 1"),
        (images(2), torch.ones(3), "one per sample"),
    ],
)
def test_bad_input_is_named(x, intensity, message):
    with pytest.raises(InputError, match=message):
        transforms.GaussianBlur()(x, intensity)
