"""A repeated direct call on one sample, against Foolbox's same attack.

benchmarks/run direct
"""

import copy
import warnings
from functools import partial

import foolbox
import torch
import torchvision
from torch import nn

import torchstress as ts
from benchmarks.harness import DEVICE, print_machine, print_ratio, race_on_one_core
from tests.support import shared

EPS = 8 / 255


def tiny_cnn():
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(6272, 10)]
    return nn.Sequential(*layers)


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = tiny_cnn()

    def forward(self, x):
        return self.layers(x)


def repeated(work, count):
    return lambda: [work() for _ in range(count)]


def compare(label, model, x, eps, ours, theirs, count, first):
    """`first` is the sample on which the model is checked, and which later calls may replay."""
    model = copy.deepcopy(model)
    ours(model, first, model(first).argmax(1))
    y, wrapped = model(x).argmax(1), foolbox.PyTorchModel(model, (0, 1), DEVICE)
    calls = {
        "attack": partial(ours, model, x, y),
        "Foolbox": partial(theirs, wrapped, x, y, epsilons=eps),
        "perturb": partial(ours.perturb, model, x, y),
        "Foolbox's run": partial(theirs.run, wrapped, x, y, epsilon=eps),
    }
    label += ", robust" if calls["attack"]().robust else ", fooled"
    times = race_on_one_core({name: repeated(call, count) for name, call in calls.items()}, rounds=15)
    for name, peer in (("attack", "Foolbox"), ("perturb", "Foolbox's run")):
        detail = f"{1000 * times[name] / count:.2f} ms against {1000 * times[peer] / count:.2f}"
        print_ratio(f"{label}: {name} / {peer}", times[name] / times[peer], at_most=2, detail=detail)


if __name__ == "__main__":
    print_machine()
    warnings.simplefilter("ignore", ts.TorchstressWarning)
    torch.manual_seed(0)
    x = torch.rand(1, 3, 32, 32, device=DEVICE)
    models = {
        "tiny CNN": (tiny_cnn(), 20),
        "the same in a class": (Custom(), 20),
        "CIFAR-10 ResNet": (shared.ResNet4b(), 10),
        "ResNet-18": (torchvision.models.resnet18(), 2),
    }
    for name, (model, count) in models.items():
        model.to(DEVICE).eval()
        # At the small radius the sample stays robust, so that ending early saves no step.
        for eps in (EPS, EPS / 1000):
            fgsm = ts.attacks.FGSM(eps), foolbox.attacks.FGSM()
            compare(f"{name}, FGSM", model, x, eps, *fgsm, count, x)
            compare(f"{name}, FGSM, a new sample", model, x, eps, *fgsm, count, 1 - x)
            pgd = ts.attacks.PGD(eps, steps=10), foolbox.attacks.LinfPGD(rel_stepsize=0.25, steps=10)
            compare(f"{name}, PGD-10", model, x, eps, *pgd, count // 2, x)
