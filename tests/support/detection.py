"""Red, green and blue rectangles on grey, and a differentiable detector of them. Their classes are 1, 2 and 3."""

import json

import torch
from PIL import Image
from torch import nn

NAMES = ("red", "green", "blue")


class Rectangles(nn.Module):
    """A box from the mean and variance of where each colour is."""

    def __init__(self, sharpness=40.0, first_class=1):
        super().__init__()
        self.sharpness, self.first_class = nn.Parameter(torch.tensor(sharpness)), first_class

    def forward(self, images):
        return [self._one(image) for image in images]

    def _one(self, image):
        mask = torch.sigmoid(self.sharpness * (image - image.mean(0) - 0.2))
        sides = []
        for weights in (mask.sum(1), mask.sum(2)):
            weights, places = weights / weights.sum(1, keepdim=True), torch.arange(weights.shape[1]).to(image) + 0.5
            centre = weights @ places
            sides.append((centre, (3 * (weights * (places - centre[:, None]) ** 2).sum(1)).sqrt()))
        boxes = torch.stack([centre + sign * half for sign in (-1, 1) for centre, half in sides], 1)
        scores = 1 - torch.exp(-mask.sum((1, 2)) / 40)
        return {"boxes": boxes, "labels": torch.arange(3, device=image.device) + self.first_class, "scores": scores}


def scenes(count=10):
    """uint8 images of three sizes, and their targets. The second has no objects."""
    draw, images, targets = torch.Generator().manual_seed(0), [], []
    for index in range(count):
        image = torch.full((3, *[(32, 48), (40, 48), (32, 48), (36, 52)][index % 4]), 100, dtype=torch.uint8)
        labels, boxes = [] if index == 1 else [index % 3, (index + 1) % 3], []
        for place, label in enumerate(labels):
            left, top, width, height = torch.randint(6, (4,), generator=draw).tolist()
            boxes.append([left := left + 4 + 20 * place, top := top + 6, left + 9 + width, top + 10 + height])
            image[label, top : boxes[-1][3], left : boxes[-1][2]] = 230
        images.append(image)
        targets.append({"boxes": torch.tensor(boxes).float(), "labels": torch.tensor(labels).long() + 1})
    return images, targets


def _save(images, folder):
    folder.mkdir(parents=True)
    for index, image in enumerate(images):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(folder / f"{index}.png")


def write_coco(root, box=lambda left, top, right, bottom: [left, top, right - left, bottom - top]):
    images, targets = scenes()
    _save(images, root / "val2017")
    objects = [
        (i, *pair)
        for i, t in enumerate(targets)
        for pair in zip(t["boxes"].tolist(), t["labels"].tolist(), strict=True)
    ]
    content = {
        "images": [
            {"id": i, "file_name": f"{i}.png", "height": x.shape[1], "width": x.shape[2]} for i, x in enumerate(images)
        ],
        "annotations": [{"image_id": i, "bbox": box(*corners), "category_id": label} for i, corners, label in objects],
        "categories": [{"id": i + 1, "name": name} for i, name in enumerate(NAMES)],
    }
    (root / "annotations").mkdir()
    (file := root / "annotations" / "instances_val2017.json").write_text(json.dumps(content))
    return file


def write_yolo(root, box=lambda x0, y0, x1, y1: [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]):
    images, targets = scenes()
    _save(images, root / "images" / "val")
    (root / "labels" / "val").mkdir(parents=True)
    for index, (image, target) in enumerate(zip(images, targets, strict=True)):
        if len(target["labels"]):
            corners = (target["boxes"] / torch.tensor(image.shape[:0:-1] * 2)).tolist()
            lines = [[label - 1, *box(*own)] for label, own in zip(target["labels"].tolist(), corners, strict=True)]
            (root / "labels" / "val" / f"{index}.txt").write_text("\n".join(" ".join(map(str, line)) for line in lines))
    (file := root / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: [{', '.join(NAMES)}]\n")
    return file
