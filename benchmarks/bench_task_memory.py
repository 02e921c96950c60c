"""Peak memory of a segmentation sweep and of a detection sweep, at one and ten times the images.

    benchmarks/run task_memory [segmentation|detection] [--images 500]

Run one task per process, since the peak never falls. The images have 256 x 256 pixels, and are drawn as they are read.
"""

import argparse
import warnings

import torch
from torch import nn

import torchstress as ts
from benchmarks.harness import peak_megabytes, print_machine

SIZE, CLASSES, DETECTIONS = 256, 4, 100


def boxes(count, generator=None):
    corner, extent = SIZE / 2 * torch.rand(2, count, 2, generator=generator)
    return torch.cat([corner, corner + extent + 1], 1)


class Drawn(torch.utils.data.Dataset):
    def __init__(self, count, task):
        self.count, self.task = count, task

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        image = torch.randint(256, (3, SIZE, SIZE), generator=generator, dtype=torch.uint8)
        if self.task == "segmentation":
            return image, image[0].long() % CLASSES
        return image, {"boxes": boxes(7, generator), "labels": torch.arange(7) % CLASSES}


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("boxes", boxes(DETECTIONS))

    def forward(self, images):
        labels = torch.arange(DETECTIONS) % CLASSES
        return [{"boxes": self.boxes, "labels": labels, "scores": image[0, 0, :DETECTIONS]} for image in images]


def main():
    models = {"segmentation": nn.Conv2d(3, CLASSES, 4, 4), "detection": Detector()}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", nargs="?", choices=models, default="segmentation")
    parser.add_argument("--images", type=int, default=500)
    args = parser.parse_args()
    warnings.simplefilter("ignore", ts.TorchstressWarning)  # the models are untrained
    print_machine()
    idle = peak_megabytes()
    for count in (args.images, 10 * args.images):
        ts.sweep(models[args.task], Drawn(count, args.task), None, ["brightness"], [0, 1], task=args.task)
        print(f"{args.task}, {count:6,d} images: {peak_megabytes() - idle:5.0f} MB", flush=True)


if __name__ == "__main__":
    main()
