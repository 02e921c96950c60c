"""`fast` against SEA (Croce et al., 2024) on two segmenters: pixel accuracy, mIoU and model passes.

The baseline is written here from the paper: three APGD runs of 300 steps, on the masked cross-entropy, its
class-balanced form and the Jensen-Shannon divergence, at 2, 1.5 and 1 times eps for 30, 30 and 40% of the steps. Its
pixel accuracy takes each image's worst run, and its mIoU the choice of runs that a greedy search finds worst.

The models are a linear head on a ResNet-18, on VOC images, and a small network that is trained adversarially here, on
drawn shapes. Options: --models NAME ..., --images N, --size PIXELS (of the VOC images), --eps K ... (in 255ths),
--half 0 (the images on which `fast` was tuned, instead of the others),
--cache DIR (keeps the trained network and the baseline's counts).
"""

import argparse
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

from benchmarks.harness import print_machine
from tests.support.shared import DATA
from torchstress import Normalized, attacks
from torchstress.tasks import Segmentation

VOC = DATA / "voc2012_val54"
TASK = Segmentation()
STAGES = ((2.0, 90), (1.5, 90), (1.0, 120))


class ResNetHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=(3, 4))
        self.head = nn.Conv2d(768, 21, 1)
        self.head.load_state_dict(load_file(VOC / "head_resnet18.safetensors"))

    def forward(self, x):
        fine, coarse = self.backbone(x)
        return self.head(torch.cat([fine, functional.interpolate(coarse, fine.shape[2:], mode="bilinear")], 1))


def resnet(count, size, half, _):
    names = (VOC / "ImageSets/Segmentation/val.txt").read_text().split()[half::2]
    names = [names[index * len(names) // count] for index in range(count)]

    def read(folder, suffix, how):
        files = (Image.open(VOC / folder / f"{name}.{suffix}").resize((size, size), how) for name in names)
        return torch.from_numpy(np.stack([np.array(file) for file in files]))

    x = read("JPEGImages", "jpg", Image.Resampling.BILINEAR).permute(0, 3, 1, 2).contiguous() / 255
    model = Normalized(ResNetHead(), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    return model, x, read("SegmentationClass", "png", Image.Resampling.NEAREST).long()


def shapes(count, size=32):
    """Discs, squares, diamonds and bars, each with a hue of its own, on a mottled ground."""
    x = 0.35 + 0.3 * functional.interpolate(torch.rand(count, 3, 5, 5), size, mode="bilinear")
    y, axis = torch.zeros(count, size, size, dtype=torch.long), torch.arange(size)
    hues = torch.tensor([[1.0, -1, -1], [-1, 1, -1], [-1, -1, 1], [1, 1, -1]])
    for _ in range(3):
        kind, (row, column) = torch.randint(4, (count,)), size * torch.rand(2, count, 1, 1)
        down, across = (axis[:, None] - row).abs(), (axis - column).abs()
        reach = torch.stack([down.hypot(across), down.maximum(across), down + across, (2 * down).maximum(across / 2)])
        inside = reach[kind, torch.arange(count)] < 4 + 6 * torch.rand(count, 1, 1)
        colour = 0.5 + hues[kind] * (0.05 + 0.15 * torch.rand(count, 1)) + 0.04 * torch.randn(count, 3)
        x, y = torch.where(inside[:, None], colour[..., None, None], x), torch.where(inside, kind[:, None, None] + 1, y)
    return (x + 0.03 * torch.randn_like(x)).clamp(0, 1), y


def robust(count, _, half, cache):
    torch.manual_seed(0)
    x, y = (part[half::2] for part in shapes(2 * count))
    layers = [(3, 16, 3, 2, 1), (16, 16, 3, 1, 1), (16, 16, 3, 1, 2, 2)]
    network = nn.Sequential(*(part for layer in layers for part in (nn.Conv2d(*layer), nn.ReLU())), nn.Conv2d(16, 5, 1))
    model = Normalized(network, 0.5, 0.1)

    def train():
        torch.manual_seed(1)
        steps, eps = 400, 8 / 255
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        for _ in range(steps):
            images, masks = shapes(16)
            point = images + eps * (2 * torch.rand_like(images) - 1)
            for _ in range(2):
                loss = functional.cross_entropy(full_size(model, point.requires_grad_()), masks)
                point = within(images, point.detach() + eps * torch.autograd.grad(loss, point)[0].sign(), eps)
            optimizer.zero_grad()
            functional.cross_entropy(full_size(model, point), masks).backward()
            optimizer.step()
            schedule.step()
        return model.state_dict()

    model.load_state_dict(cached(cache, "robust", train))
    return model, x, y


def cached(folder, name, compute):
    if folder is None:
        return compute()
    if not (file := Path(folder) / f"{name}.safetensors").exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        save_file(compute(), file)
    return load_file(file)


def full_size(model, x):
    return functional.interpolate(model(x), x.shape[2:], mode="bilinear")


def within(x, point, eps):
    return (x + (point - x).clamp(-eps, eps)).clamp(0, 1)


def sea_loss(name, logits, y):
    """The value whose gradient is followed `[B]`, the cross-entropy that steers the step size, and the right pixels."""
    entropy = functional.cross_entropy(logits, y, ignore_index=255, reduction="none")
    right = logits.detach().max(1).indices == y
    if name == "js":
        p = (-entropy).exp()
        value = -p * entropy - (1 + p) * p.log1p()
    else:
        sizes = torch.bincount(y[y != 255], minlength=256).clamp_min(1)
        value = entropy * right / (sizes[y] if name == "balanced" else 1)
    return value.sum((1, 2)), entropy.detach().sum((1, 2)), right.sum((1, 2))


def apgd(model, x, y, start, eps, steps, name):
    """Croce and Hein (2020). It gives each image's point with the fewest right pixels."""

    def evaluate(point):
        point = point.detach().requires_grad_()
        value, entropy, right = sea_loss(name, full_size(model, point), y)
        return torch.autograd.grad(value.sum(), point)[0], entropy, right

    point = previous = within(x, start, eps)
    gradient, loss, fewest = evaluate(point)
    best, top, top_point, top_gradient, top_at_check = point.clone(), loss, point.clone(), gradient.clone(), loss
    size, rises, reduced = torch.full((len(x), 1, 1, 1), 2 * eps), torch.zeros(len(x)), torch.ones(len(x), dtype=bool)
    period, since = int(0.22 * steps), 0
    for step in range(steps - 1):
        ahead, share = within(x, point + size * gradient.sign(), eps), 0.75 if step else 1.0
        point, previous = within(x, point + share * (ahead - point) + (1 - share) * (point - previous), eps), point
        gradient, new, right = evaluate(point)
        best[right < fewest], higher = point[right < fewest], new > top
        top_point[higher], top_gradient[higher] = point[higher], gradient[higher]
        fewest, top, rises, loss, since = fewest.minimum(right), top.maximum(new), rises + (new > loss), new, since + 1
        if since == period:
            reduced = (rises <= 0.75 * period) | (~reduced & (top <= top_at_check))
            size[reduced] /= 2
            point[reduced], gradient[reduced] = top_point[reduced], top_gradient[reduced]
            period, since = max(period - int(0.03 * steps), int(0.06 * steps)), 0
            top_at_check, rises = top, torch.zeros(len(x))
    return best


def sea(model, x, y, eps):
    """Each run's counts of pixels, `[run, N, 3, classes]`."""
    torch.manual_seed(0)
    runs = []
    for name in ("masked", "balanced", "js"):
        point = x + 2 * eps * (2 * torch.rand_like(x) - 1)
        for factor, steps in STAGES:
            point = apgd(model, x, y, point, factor * eps, steps, name)
        runs.append(counted(model(point), y))
    return {"pixels": torch.stack(runs)}


def counted(logits, y):
    return TASK.statistics(logits, y)["pixels"]


def figures(pixels):
    return [100 * TASK.metric(name, {"pixels": pixels}, None) for name in ("pixel_accuracy", "miou")]


def worst_of(runs):
    images = torch.arange(runs.shape[1])
    choice = runs[:, :, 0].sum(2).argmin(0)
    accuracy = figures(runs[choice, images])[0]
    for image in images.repeat(5):
        trials = [choice.index_fill(0, image, run) for run in range(len(runs))]
        choice = min(trials, key=lambda trial: figures(runs[trial, images])[1])
    return accuracy, figures(runs[choice, images])[1]


MODELS = {"robust": (robust, [8, 12]), "resnet": (resnet, [0.25, 0.5])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--images", type=int, default=16)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--half", type=int, default=1, choices=(0, 1))
    parser.add_argument("--eps", nargs="+", type=float)
    parser.add_argument("--cache")
    args = parser.parse_args()
    print_machine()
    for name in args.models:
        build, radii = MODELS[name]
        model, x, y = build(args.images, args.size, args.half, args.cache)
        model = model.eval().requires_grad_(False).to(memory_format=torch.channels_last)
        print(f"{name}, {len(x)} images of {x.shape[2]} pixels: pixel accuracy, mIoU, passes per image")
        print("  clean          {:5.1f} {:5.1f}".format(*figures(counted(model(x), y))), flush=True)
        for radius in args.eps or radii:
            eps, label = radius / 255, f"{name}-{args.half}-{len(x)}-{x.shape[2]}-{radius:g}"
            runs = cached(args.cache, label, lambda: sea(model, x, y, eps))["pixels"]  # noqa: B023
            print("  {:4g}/255 SEA   {:5.1f} {:5.1f}  1800".format(radius, *worst_of(runs)), flush=True)
            for attack in (attacks.build("fast", eps=eps), attacks.PGD(eps)):
                result = attack(model, x, y, task=TASK)
                accuracy, miou = figures(counted(result.logits, y))
                passes = result.passes.total / len(x)
                print(f"  {radius:4g}/255 {attack.name:5} {accuracy:5.1f} {miou:5.1f} {passes:5.0f}", flush=True)


if __name__ == "__main__":
    main()
