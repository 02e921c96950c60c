"""The sweep against bare passes, JPEG decoding and visprobe, its growth with the data, and blur against its peers."""

import copy
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torchvision
import torchvision.transforms.v2

import torchstress as ts
from benchmarks.harness import DEVICE, cpu_seconds, print_machine, print_ratio, race
from tests.support import shared
from tests.support.models import images
from torchstress.loading import ImageFolder, Preprocess
from torchstress.loading.images import read_image

COLUMNS = 1 + 4 * 5  # the clean column, and four transforms at five intensities


def bare_passes(model, x, batch_size, layout=torch.contiguous_format):
    """The floor: as many rows as the sweep has, already on the device, with nothing else done."""
    rows = x.to(DEVICE).repeat(-(-batch_size // len(x)), 1, 1, 1)[:batch_size].contiguous(memory_format=layout)

    @torch.no_grad()
    def run():
        for start in range(0, COLUMNS * len(x), batch_size):
            model(rows[: COLUMNS * len(x) - start])

    return run


def best(times, prefix):
    return min(seconds for name, seconds in times.items() if name.startswith(prefix))


def resnet18():
    on_gpu = DEVICE.type == "cuda"
    model = torchvision.models.resnet18().eval().to(DEVICE)
    x = images(512 if on_gpu else 8, 3, 224, 224)
    y = torch.zeros(len(x), dtype=torch.long)
    floors = {f"bare {size}": bare_passes(model, x, size) for size in ((256, 1024) if on_gpu else (4, 12))}
    times = race({"ours": lambda: ts.sweep(model, x, y), **floors}, rounds=5)
    ratio, detail = times["ours"] / best(times, "bare"), f"{times['ours']:.2f} s, {len(x)} images"
    print_ratio("ResNet-18 at 224 px: sweep / bare passes at their best batch", ratio, at_most=1.15, detail=detail)


def resnet18_cifar():
    model, (x, y) = torchvision.models.resnet18(num_classes=10).eval().to(DEVICE), shared.cifar10(128)
    floors = {f"bare {size}": bare_passes(model, x, size) for size in (128, 256, 512)}
    floors |= {f"channels-last {size}": bare_passes(model, x, size, torch.channels_last) for size in (256, 512)}
    unseen = [copy.deepcopy(model) for _ in range(6)]  # a model's first sweep also hashes its weights
    sweeps = {"first": lambda: ts.sweep(unseen.pop(), x, y), "later": lambda: ts.sweep(model, x, y)}
    times = race({**sweeps, **floors}, rounds=5)
    for name in sweeps:
        label = f"ResNet-18 on 128 CIFAR-10 images: {name} sweep / bare passes"
        print_ratio(label, times[name] / best(times, "bare"), at_most=1.1, detail=f"{times[name]:.2f} s")
        print_ratio("  the same / bare passes of channels-last images", times[name] / best(times, "channels-last"))


def jpeg():
    """The model has one core, and decoding is timed on one: where decoding takes longer, and where the model does."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    files = sorted((shared.DATA / "imagenet_sample/val").glob("*/*"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "0").mkdir()
        for index, file in enumerate(files * 20):
            Path(folder, "0", f"{index}.jpg").symlink_to(file)
        light = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 16, 16), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
        for name, model, limit in (("one layer", light, None), ("ResNet-18", torchvision.models.resnet18(), 888)):
            from_files(ImageFolder(folder, Preprocess(256, 224), limit=limit), model.eval().to(DEVICE), name)
        several_models(ImageFolder(folder, Preprocess(256, 224), limit=2000), light)
    decoding("256 px", files)
    decoding("640 px", sorted((shared.DATA / "coco_val80/val2017").iterdir()))
    torch.set_num_threads(threads)


def decoding(name, files):
    """Decode, resize and crop on one core. torchvision.io resizes to other pixels than Pillow's pipeline does."""
    steps, ours = torchvision.transforms, Preprocess(256, 224)
    pillow = steps.Compose([steps.Resize(256), steps.CenterCrop(224), steps.PILToTensor()])
    tensors = steps.v2.Compose([steps.v2.Resize(256), steps.v2.CenterCrop(224)])
    readers = {
        "ours": lambda file: read_image(file, ours),
        "torchvision on Pillow": lambda file: pillow(torchvision.datasets.folder.pil_loader(file)).contiguous(),
        "torchvision.io": lambda file: tensors(torchvision.io.decode_image(file, "RGB")).contiguous(),
    }
    times = race({key: lambda read=read: list(map(read, files)) for key, read in readers.items()}, 5, clock=cpu_seconds)
    for peer in list(readers)[1:]:
        same = sum(torch.equal(readers["ours"](file), readers[peer](file)) for file in files)
        rates = f"{len(files) / times['ours']:.0f} and {len(files) / times[peer]:.0f} per CPU-second"
        label, detail = f"JPEG files of {name}: {peer} / ours", f"{rates}; same pixels in {same} of {len(files)}"
        print_ratio(label, times[peer] / times["ours"], detail=detail)


def several_models(dataset, model):
    models = {name: copy.deepcopy(model) for name in "abcd"}
    settings = {"env_strategies": ["none"], "severities": [0], "attack": "none", "verbose": False}

    def experiment(names):
        ts.CompositionalExperiment({name: models[name] for name in names}, dataset, **settings).run(confirm=True)

    contenders = {"together": lambda: experiment(models), "apart": lambda: list(map(experiment, models))}
    times = race(contenders, rounds=2, warm_up=False, clock=cpu_seconds)
    detail = f"{times['together']:.1f} CPU seconds, {len(dataset):,} files"
    print_ratio("JPEG files, four light models: apart / together", times["apart"] / times["together"], detail=detail)


def from_files(dataset, model, name):
    rows = (torch.stack([dataset[index][0] for index in range(4 if DEVICE.type == "cpu" else 200)]) / 255).to(DEVICE)

    @torch.no_grad()
    def passes():
        for _ in range(len(dataset) // len(rows)):
            model(rows)

    def decode():
        for index in range(len(dataset)):
            dataset[index]

    def ours():
        ts.sweep(model, dataset, transforms=["none"], intensities=[0])

    times = race({"ours": ours, "decoding": decode, "model": passes}, rounds=2, warm_up=False)
    detail = ", ".join(f"{part} {seconds:.1f} s" for part, seconds in times.items())
    ratio = times["ours"] / max(times["decoding"], times["model"])
    print_ratio(f"JPEG files, {name}: sweep / the longer of decoding and model", ratio, at_most=1.1, detail=detail)


def small_resnet():
    import visprobe

    if shared.DATA.is_dir():
        model, (x, y) = shared.cifar10_resnet(), shared.cifar10(10_000)
    else:
        print("The shared data is absent: the small ResNet has random weights and images.")
        model, x, y = shared.ResNet4b().eval(), images(10_000, 3, 32, 32), torch.zeros(10_000, dtype=torch.long)
    model, few_x, few_y = model.to(DEVICE), x[:1000], y[:1000]

    def peer(batch_size):
        with tempfile.TemporaryDirectory() as folder:
            options = {"checkpoint_dir": folder, "batch_size": batch_size, "device": DEVICE.type, "verbose": False}
            visprobe.CompositionalExperiment({"m": model}, few_x, few_y, attack="none", **options).run(confirm=True)

    def ours():
        with tempfile.TemporaryDirectory() as folder:
            options = {"checkpoint_dir": folder, "verbose": False}
            ts.CompositionalExperiment({"m": model}, few_x, few_y, attack="none", **options).run()

    floors = {f"bare {size}": bare_passes(model, few_x, size) for size in (256, 1000)}
    times = race({"ours": ours, "peer default": lambda: peer(50), "peer tuned": lambda: peer(500), **floors})
    detail = f"{times['ours']:.2f} s, 1,000 images"
    print_ratio("Small ResNet: experiment / bare passes", times["ours"] / best(times, "bare"), detail=detail)
    print_ratio("Small ResNet: visprobe at its defaults / ours", times["peer default"] / times["ours"], at_least=2)
    print_ratio("Small ResNet: visprobe at batch 500 / ours", times["peer tuned"] / times["ours"])
    sizes = {"few": lambda: ts.sweep(model, few_x, few_y), "all": lambda: ts.sweep(model, x, y)}
    times = race(sizes, rounds=2, warm_up=False)
    print_ratio("Small ResNet: 10,000 images / 1,000 images", times["all"] / times["few"], at_most=11)


def blur(count, size):
    import kornia

    x, sigma = images(count, 3, size, size).to(DEVICE), torch.linspace(0.6, 3, count, device=DEVICE)
    ours = ts.transforms.GaussianBlur()
    times = race(
        {
            "ours": lambda: ours(x, sigma / 3),
            "kornia (a sigma per row)": lambda: kornia.filters.gaussian_blur2d(x, 19, sigma[:, None].expand(-1, 2)),
            "torchvision (one sigma)": lambda: torchvision.transforms.v2.functional.gaussian_blur(x, [19, 19], [3, 3]),
        },
        rounds=5,
    )
    for name in list(times)[1:]:
        print_ratio(f"Blur of {count} images at {size} px: {name} / ours", times[name] / times["ours"])


if __name__ == "__main__":
    parts = {"resnet18": resnet18, "small": small_resnet, "blur": lambda: (blur(512, 32), blur(16, 224))}
    if shared.DATA.is_dir():
        parts |= {"cifar": resnet18_cifar, "jpeg": jpeg}
    warnings.simplefilter("ignore", ts.TorchstressWarning)  # the models are untrained
    print_machine()
    for part in sys.argv[1:] or parts:
        parts[part]()
