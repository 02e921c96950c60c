"""What scoring and the model checks cost beside the model, for each task.

    benchmarks/run scoring [segmentation] [detection] [rows] [--images 32] [--rounds 2]
    benchmarks/run scoring memory [--images 32] [--attack pgd]      (by itself, since a peak never falls)

The networks are untrained and the masks random. Every sample is then a mistake, which is the checks' costliest case.
"""

import argparse
import contextlib
import io
import json
import warnings

import torch
from torch import nn
from torch.nn import functional
from torchvision.models import segmentation as segmenters

import torchstress as ts
from benchmarks.harness import DEVICE, peak_megabytes, print_machine, print_ratio, race_on_one_core
from tests.support.shared import DATA
from torchstress.studies.sweep.resampling import resampled_cells
from torchstress.tasks import Classification, Detection, Embedding, MultiLabel, Regression
from torchstress.tasks.detection.calling import detect
from torchstress.tasks.resampling import resampled_metrics
from torchstress.transforms import get_all_perturbations

TRANSFORMS, LEVELS = ("blur", "noise"), (0, 0.5, 1)


class Out(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x)["out"]


def lraspp(classes):
    return Out(segmenters.lraspp_mobilenet_v3_large(weights=None, weights_backbone=None, num_classes=classes))


def segformer(classes):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    return SegformerForSemanticSegmentation(SegformerConfig(num_labels=classes))


@torch.no_grad()
def plain_loop(model, x, y, score):
    """One image at a time on a CPU, where that is quickest."""
    catalog, size = get_all_perturbations(), 1 if DEVICE.type == "cpu" else 8
    for transform, level in [(None, 0), *((catalog[name], level) for name in TRANSFORMS for level in LEVELS[1:])]:
        for images, targets in zip(x.to(DEVICE).split(size), y.to(DEVICE).split(size), strict=True):
            outputs = model(images if transform is None else transform(images, level))
            outputs = getattr(outputs, "logits", outputs)
            if outputs.shape[2:] != targets.shape[1:]:
                outputs = functional.interpolate(outputs, targets.shape[1:], mode="bilinear")
            score(outputs, targets)


def confusion(logits, y):
    return torch.bincount((y * logits.shape[1] + logits.argmax(1)).flatten(), minlength=logits.shape[1] ** 2)


def errors(depth, y):
    return (depth[:, 0] - y).abs().sum(), (depth[:, 0] - y).square().sum()


def segmentation(args):
    cases = [
        ("LR-ASPP, 21 classes, 512 px", lraspp, 21, (512, 512), (512, 512)),
        ("LR-ASPP, 19 classes, 320 x 640 to masks of 360 x 720", lraspp, 19, (320, 640), (360, 720)),
        ("SegFormer-B0, 59 classes, 384 px", segformer, 59, (384, 384), (384, 384)),
        ("LR-ASPP for depth, 480 x 640", lraspp, 1, (480, 640), (480, 640)),
    ]
    for label, build, classes, size, mask in cases:
        model, x = build(classes).eval().to(DEVICE), torch.rand(args.images, 3, *size)
        y = torch.randint(classes, (len(x), *mask)) if classes > 1 else 1 + torch.rand(len(x), *mask)
        task, score = ("segmentation", confusion) if classes > 1 else ("regression", errors)
        ts.sweep(model, x[:2], y[:2], TRANSFORMS, [0], task=task)  # imports, and the choice of kernels
        times = race_on_one_core(
            {
                "plain": lambda: plain_loop(model, x, y, score),  # noqa: B023
                "sweep": lambda: ts.sweep(model, x, y, TRANSFORMS, LEVELS, task=task),  # noqa: B023
            },
            rounds=args.rounds,
            warm_up=DEVICE.type != "cpu",
        )
        detail = f"{times['sweep']:.1f} s, {times['plain']:.1f} s"
        print_ratio(f"{label}: sweep / loop", times["sweep"] / times["plain"], at_most=1.25, detail=detail)


class Streets(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        image = torch.randint(256, (3, 1024, 2048), generator=torch.Generator().manual_seed(index), dtype=torch.uint8)
        return image, image[0] % 19


def memory(args):
    attack = args.attack and ts.attacks.build(
        args.attack, **{"pgd": {"steps": 4}, "fast": {"effort": 0.1}}[args.attack]
    )
    model = nn.Conv2d(3, 19, 1) if attack else lraspp(19)  # the gradient of a real one takes gigabytes by itself
    ts.sweep(model, Streets(args.images), None, ["noise"], [0, 1], task="segmentation", attack=attack, batch_size=1)
    print(f"19 x 1024 x 2048 logits, {args.images} images, attack {args.attack}: a peak of {peak_megabytes():.0f} MB")


def drawn_scenes(count, objects, classes, extent):
    """COCO's two lists. Each object has five loose detections, and false ones fill up to 100."""
    truth, found = [], []
    for image in range(count):
        boxes = torch.cat([torch.rand(objects, 2) * extent, 8 + torch.rand(objects, 2) * 120], 1)
        labels = torch.randint(classes, (objects,))
        source = torch.arange(100) % objects
        loose = (boxes[source] * (1 + 0.06 * torch.randn(100, 4))).abs()
        loose[5 * objects :, :2] += 60
        for box, label in zip(boxes.tolist(), labels.tolist(), strict=True):
            own = {"id": len(truth) + 1, "area": box[2] * box[3], "iscrowd": int(len(truth) % 50 == 0)}
            truth.append({"image_id": image, "category_id": label, "bbox": box, **own})
        for box, label, score in zip(loose.tolist(), labels[source].tolist(), torch.rand(100).tolist(), strict=True):
            found.append({"image_id": image, "category_id": label, "bbox": box, "score": score})
    lists = {"images": [{"id": i} for i in range(count)], "categories": [{"id": i} for i in range(classes)]}
    return {**lists, "annotations": truth}, found


def as_tensors(truth, entries, fields):
    by_image = {image["id"]: [] for image in sorted(truth["images"], key=lambda image: image["id"])}
    for entry in entries:
        by_image[entry["image_id"]].append(entry)
    for own in by_image.values():
        boxes = torch.tensor([entry["bbox"] for entry in own]).view(-1, 4)
        rest = {name: torch.tensor([entry[key] for entry in own]) for name, key in fields.items()}
        yield {"boxes": torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1), **rest}


def detection(args):
    from faster_coco_eval import COCO, COCOeval_faster

    cases = {
        "1,000 scenes of 80 classes": drawn_scenes(1000, 7, 80, 500),
        "300 crowds of 40": drawn_scenes(300, 40, 1, 250),
    }
    if (folder := DATA / "coco_val80").exists():
        files = folder / "annotations/instances_val2017.json", folder / "detr_resnet50_detections.json"
        cases["DETR on 80 images"] = [json.loads(file.read_text()) for file in files]
    for label, (truth, found) in cases.items():
        task, count, figures = Detection(), len(truth["images"]), {}
        answers = list(as_tensors(truth, found, {"labels": "category_id", "scores": "score"}))
        fields = {"labels": "category_id", "iscrowd": "iscrowd", "area": "area"}
        y = task.targets(list(as_tensors(truth, truth["annotations"], fields)), count).to(DEVICE)
        outputs = detect(lambda _: answers, 100, torch.zeros(count, 3, 1, 1, device=DEVICE))  # noqa: B023
        objects = COCO(truth)
        detections = objects.loadRes(found)  # not timed, as ours are in tensors already

        def ours(task=task, outputs=outputs, y=y, figures=figures):
            statistics = task.statistics(outputs, y)
            figures["ours"] = torch.tensor([task.metric(name, statistics, y) for name in task.metrics])

        def theirs(objects=objects, detections=detections, figures=figures):
            evaluation = COCOeval_faster(objects, detections, "bbox")
            with contextlib.redirect_stdout(io.StringIO()):
                for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
                    step()
            figures["theirs"] = torch.tensor(evaluation.stats[:12])

        times = race_on_one_core({"ours": ours, "theirs": theirs}, args.rounds)
        gap = float((figures["ours"].nan_to_num(-1) - figures["theirs"]).abs().max())
        detail = f"{1e3 * times['ours'] / count:.2f} ms an image; the 12 figures differ by {gap:.0e}"
        print_ratio(f"{label}: scoring / faster-coco-eval", times["ours"] / times["theirs"], at_most=1, detail=detail)


def rows(args):
    """All that a sweep does with a row's outputs, the bootstrap included, beside a head that gives them."""
    count, draw = 4000, lambda *shape: torch.randn(*shape, device=DEVICE)
    embeddings = draw(count, 768)
    cases = {
        "1,000 classes": (Classification(), draw(count, 1000), torch.randint(1000, (count,))),
        "21,843 classes": (Classification(), draw(count, 21_843), torch.randint(21_843, (count,))),
        "1,000 labels, 1% positive": (MultiLabel(), draw(count, 1000), torch.rand(count, 1000) < 0.01),
        "40 labels, 25% positive": (MultiLabel(), draw(count, 40), torch.rand(count, 40) < 0.25),
        "regression of 1,000 values": (Regression(), draw(count, 1000), torch.randn(count, 1000)),
        "embeddings of 768": (Embedding().with_clean(embeddings), embeddings + draw(count, 768), torch.arange(count)),
    }
    for label, (task, outputs, y) in cases.items():
        features, head = draw(count, 2048), nn.Linear(2048, outputs.shape[1], device=DEVICE).requires_grad_(False)

        def score(task=task, outputs=outputs, y=y):
            chunks = zip(outputs.split(200), y.to(DEVICE).split(200), strict=True)
            parts = [{**task.statistics(*chunk), "usable": task.usable(chunk[0])} for chunk in chunks]
            statistics = {name: torch.cat([part[name] for part in parts]).cpu() for name in parts[0]}
            for name in task.metrics:
                task.metric(name, statistics, y)
            task.per_class(statistics, y)
            for name in resampled_metrics(task):
                resampled_cells(task, name, {key: values[None] for key, values in statistics.items()}, y)

        times = race_on_one_core({"scoring": score, "head": lambda: head(features)}, args.rounds, False)  # noqa: B023
        detail = f"{1e6 * times['scoring'] / count:.0f} us a row"
        print_ratio(
            f"{label}: scoring / a linear head on 2,048 features", times["scoring"] / times["head"], detail=detail
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (segmentation, detection, rows, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--attack", choices=("pgd", "fast"))
    args = parser.parse_args()
    print_machine()
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore", category=ts.TorchstressWarning):
        for part in args.parts or list(parts)[:-1]:
            parts[part](args)
