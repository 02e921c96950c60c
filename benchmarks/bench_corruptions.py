"""The common corruptions against imagecorruptions-imaug: CPU time on one core, and a ResNet-18's accuracy.

The preset is "coco", which is that package's. Both sides get the same ImageNet files, cropped to 224 pixels.
Options: --timed N (images per severity), --images N (for the accuracy; 0 skips it), --severities K ...
"""

import argparse
import csv
from statistics import fmean

import cv2
import imagecorruptions
import numpy as np
import timm
import torch
from PIL import Image
from torchvision.transforms.v2.functional import center_crop

from benchmarks.harness import cpu_seconds, print_machine, print_ratio
from tests.support.shared import DATA
from torchstress import Normalized
from torchstress.core import keys, stats
from torchstress.transforms import get_corruptions


def read(count):
    folder = DATA / "imagenet_sample"
    rows = list(csv.DictReader((folder / "labels.csv").read_text().splitlines()))
    rows = [rows[index] for index in np.linspace(0, len(rows) - 1, count).round().astype(int)]
    pixels = [np.array(center_crop(Image.open(folder / row["path"]).convert("RGB"), [224, 224])) for row in rows]
    return np.stack(pixels), torch.tensor([int(row["class_index"]) for row in rows])


def as_batch(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255


def theirs(pixels, name, severity):
    return np.stack([imagecorruptions.corrupt(image, severity, name) for image in pixels])


def speed(corruptions, count):
    pixels, _ = read(count)
    x = as_batch(pixels)
    key, ours, reference = keys.content_key(x), [], []
    print(f"{'ms of CPU per image, mean over the severities':<48}{'ours':>8}{'reference':>11}")
    for transform in corruptions:
        transform(x, 0.2, key=key), theirs(pixels[:1], transform.corruption, 1)  # the reference compiles a loop
        pairs = [
            (cpu_seconds(transform, x, k / 5, key=key), cpu_seconds(theirs, pixels, transform.corruption, k))
            for k in range(1, 6)
        ]
        for times, seconds in zip((ours, reference), zip(*pairs, strict=True), strict=True):
            times.append(1000 * fmean(seconds) / count)
        print(f"{transform.corruption:<48}{ours[-1]:8.2f}{reference[-1]:11.2f}", flush=True)
    detail = f"{fmean(ours):.1f} ms against {fmean(reference):.1f}"
    print_ratio("standard 15, keys given as in a sweep", sum(reference) / sum(ours), at_least=4, detail=detail)
    hashing = 1000 * cpu_seconds(keys.content_key, x) / count * sum(t.is_random for t in corruptions)
    print_ratio("standard 15, each call hashing its images", sum(reference) / (sum(ours) + hashing), at_least=4)


@torch.no_grad()
def accuracy(corruptions, count, severities):
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    model = Normalized(network, *(network.pretrained_cfg[name] for name in ("mean", "std")))
    pixels, y = read(count)
    x, verdicts = as_batch(pixels), []
    np.random.seed(0)

    def correct(batch):
        return torch.cat([model(part).argmax(1) for part in batch.split(8)]) == y

    print(f"\n{f'ResNet-18 on {count} images at severities {severities}':<48}{'ours':>8}{'reference':>11}")
    for transform in corruptions:
        ours = torch.stack([correct(transform(x, k / 5)) for k in severities])
        reference = torch.stack([correct(as_batch(theirs(pixels, transform.corruption, k))) for k in severities])
        verdicts.append(torch.stack([ours, reference]).double())
        print(f"{transform.corruption:<48}{ours.double().mean():8.1%}{reference.double().mean():11.1%}", flush=True)
    ours, reference = torch.cat(verdicts, 1).mean(1)
    low, high = (100 * end for end in stats.mean_interval(ours - reference))
    print(f"{'mean':<48}{ours.mean():8.1%}{reference.mean():11.1%}  difference {low:+.1f} to {high:+.1f} points (95%)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timed", type=int, default=16)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--severities", type=int, nargs="+", default=[1, 3, 5])
    args = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    print_machine()
    corruptions = list(get_corruptions("coco").values())
    if args.timed:
        speed(corruptions, args.timed)
    if args.images:
        accuracy(corruptions, args.images, args.severities)


if __name__ == "__main__":
    main()
