import io
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import torchstress as ts
from tests.support.loopback import kept, serving
from tests.support.models import small_cnn
from torchstress.loading import robustbench_zoo as zoo
from torchstress.loading import zoo_package
from torchstress.loading.models import load_model
from torchstress.loading.robustbench_zoo import load_zoo_model

SMALL = "Wong2020Fast"


def fresh(name, dataset="cifar10", threat="Linf"):
    torch.manual_seed(0)
    return zoo._build(zoo._find(name, dataset, threat)).eval()


def same(first, second, side=32):
    x = torch.rand(1, 3, side, side)
    with torch.no_grad():
        return torch.equal(first(x), second(x))


def test_published_layouts_and_plain_state_dicts_load(tmp_path):
    model = fresh(SMALL)
    state = {f"module.{name}": value for name, value in model.state_dict().items() if name not in ("mu", "sigma")}
    torch.save({"state_dict": state, "epoch": 15}, tmp_path / "published.pt")
    save_file(model.state_dict(), tmp_path / "plain.safetensors")
    random_state = torch.get_rng_state()
    loaded = load_model(f"robustbench:{SMALL}", tmp_path / "published.pt").model
    assert torch.equal(random_state, torch.get_rng_state())
    assert not loaded.training
    assert type(loaded).__module__.startswith("robustbench.model_zoo")
    assert same(model, loaded)
    assert same(model, load_zoo_model(SMALL, weights=tmp_path / "plain.safetensors"))


def test_a_checkpoint_with_several_sets_of_weights_gives_the_one_that_robustbench_ranks(tmp_path):
    model = fresh("Andriushchenko2020Understanding")
    best = {name: torch.zeros(()).expand_as(value) for name, value in model.state_dict().items()}
    torch.save({"best": best, "last": model.state_dict()}, tmp_path / "two.pt")
    assert same(model, load_zoo_model("Andriushchenko2020Understanding", weights=tmp_path / "two.pt"))


def test_an_imagenet_model_normalises_inside_and_never_loads_in_part(tmp_path):
    model = fresh("Salman2020Do_R18", "imagenet")
    state = model.model.state_dict()
    torch.save(state, tmp_path / "r18.pt")
    loaded = load_model("robustbench:Salman2020Do_R18", tmp_path / "r18.pt")
    assert same(model, loaded.model, 64)
    assert (loaded.preprocess.resize, loaded.preprocess.crop) == (256, 224)
    del state["layer3.0.conv1.weight"]  # RobustBench's own loader lets this pass
    torch.save(state, tmp_path / "r18.pt")
    with pytest.raises(ts.InputError, match=r"lacks model\.layer3\.0\.conv1\.weight"):
        load_zoo_model("Salman2020Do_R18", weights=tmp_path / "r18.pt")


def test_a_model_that_is_registered_with_timm(tmp_path):
    model = fresh("Debenedetti2022Light_XCiT-S12")
    torch.save(model.model.state_dict(), tmp_path / "xcit.pth.tar")
    assert same(model, load_zoo_model("Debenedetti2022Light_XCiT-S12", weights=tmp_path / "xcit.pth.tar"))


def test_names(tmp_path):
    assert str(zoo._find("Wang2023Better_WRN-28-10", None, None)) == "cifar10/Linf/Wang2023Better_WRN-28-10"
    assert zoo._find("cifar100/Linf/Wang2023Better_WRN-28-10", None, None).dataset == "cifar100"
    with pytest.raises(ts.InputError, match="Did you mean 'Wong2020Fast'"):
        load_zoo_model("Wong2020fast")
    with pytest.raises(ts.InputError, match="one of cifar10/Linf/Wong2020Fast, imagenet/Linf/Wong2020Fast"):
        load_zoo_model(SMALL, threat="L2")
    with pytest.raises(ts.InputError, match="several models called"):
        load_zoo_model("Modas2021PRIMEResNet18")
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pt")
    with pytest.raises(ts.InputError, match="does not fit cifar10/Linf/Wong2020Fast"):
        load_zoo_model(SMALL, weights=tmp_path / "other.pt")


@pytest.fixture
def drive(tmp_path, monkeypatch):
    """Sets what the download site answers."""
    zoo.zoo_names("cifar10", "Linf")  # the zoo's code comes from the real cache
    monkeypatch.setenv("TORCHSTRESS_CACHE", str(tmp_path))
    answers = []
    with serving(lambda _: answers.pop()) as (url, _):
        monkeypatch.setattr(zoo, "_DRIVE_URL", url)
        yield answers.append


def test_a_failed_download_leaves_no_cache_and_a_good_one_is_kept(drive, tmp_path):
    model, file = fresh(SMALL), io.BytesIO()
    torch.save(model.state_dict(), file)
    good, page = file.getvalue(), b"<!DOCTYPE html><title>Quota exceeded</title>"
    failures = {
        "web page": (200, page, len(page)),
        "404": (404, b"", 0),
        "cut short": (200, good[:9999], len(good)),
        "cannot be read as weights": (200, good[:9999], 9999),
    }
    for message, answer in failures.items():
        drive(answer)
        with pytest.raises(ts.InputError, match=message):
            load_zoo_model(SMALL)
        assert not kept(tmp_path)
    drive((200, good, len(good)))
    assert same(model, load_zoo_model(SMALL))
    assert same(model, load_zoo_model(SMALL))  # the site has no second answer


def test_the_zoos_code_is_fetched_without_its_tests_and_only_if_it_is_the_pinned_code(tmp_path, monkeypatch):
    real, changed = zoo_package.package_folder(), []

    def pip(command, **_):
        with zipfile.ZipFile(Path(command[command.index("--dest") + 1], "robustbench.whl"), "w") as wheel:
            wheel.writestr("tests/__init__.py", "")
            for path in real.rglob("*.*"):
                if path.suffix != ".pyc":
                    wheel.writestr(f"robustbench/{path.relative_to(real)}", path.read_bytes() + b"".join(changed))
        return subprocess.CompletedProcess(command, 0, "", "")

    monkeypatch.setenv("TORCHSTRESS_CACHE", str(tmp_path))
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.setattr(subprocess, "run", pip)
    folder = zoo_package.package_folder()
    assert list(tmp_path.iterdir()) == [folder]
    assert not list(folder.rglob("tests"))
    shutil.rmtree(folder)
    changed.append(b"#")
    with pytest.raises(ts.InputError, match="not the known one"):
        zoo_package.package_folder()
    assert not list(tmp_path.iterdir())


def test_an_architecture_that_calls_cuda_builds_without_a_gpu():
    bit = zoo_package.zoo_module("architectures.bit_rn")  # a part of Bai2023Improving, here at its smallest
    entry = {"gdrive_id": "unused", "model": lambda: bit.ResNetV2([1, 1, 1, 1], 1, head_size=10)}
    assert zoo._build(zoo._Listing("cifar10", "Linf", "BiT", entry)).mean.device.type == "cpu"


@pytest.mark.slow
def test_every_architecture_of_the_zoo_builds():
    for listing in zoo._listings(None, None):
        reads_values = any(part in listing.name for part in ("Kang2021", "Bai202", "MIMIR", "MeanSparse_Swin"))
        with torch.device("cpu" if reads_values else "meta"):
            assert list(zoo._build(listing).parameters()), listing
        assert zoo._preprocess(listing).size
        assert all(url.startswith("https://") for url in listing.urls), listing


def test_constants_that_a_constructor_sets_survive_the_loading(tmp_path, monkeypatch):
    """MixedNUTS, with its real mixing and its real published layout, around two small networks."""
    parts = zoo_package.zoo_module("architectures.comp_model")
    bit, seeds = parts.bit_rn_v2, iter(range(2))

    def small(**options):
        return bit.ResNetV2([1, 1, 1, 1], 1, **options)

    monkeypatch.setitem(bit.KNOWN_MODELS, "BiT-M-R152x2", small)
    monkeypatch.setattr(parts, "DMWideResNet", lambda **_: small_cnn(classes=100, seed=next(seeds)))
    model, files = fresh("Bai2024MixedNUTS", "cifar100"), [tmp_path / "standard.pt", tmp_path / "robust.pt"]
    for part, file in zip((model.std_model, model.rob_model), files, strict=True):
        torch.save({name: value for name, value in part.state_dict().items() if name not in ("mean", "std")}, file)
    assert same(model, load_zoo_model("cifar100/Linf/Bai2024MixedNUTS", weights=files))


def test_the_scales_of_a_composite_model_survive_the_loading(tmp_path, monkeypatch):
    parts, seeds = zoo_package.zoo_module("architectures.comp_model"), iter(range(6))
    monkeypatch.setitem(parts.bit_rn.KNOWN_MODELS, "BiT-M-R152x2", lambda **_: small_cnn(seed=next(seeds)))
    monkeypatch.setattr(parts.dm_rn, "WideResNet", lambda **_: small_cnn(seed=next(seeds)))
    monkeypatch.setattr(parts, "MixingNetV4", lambda _: small_cnn(seed=next(seeds)))
    model = fresh("Bai2023Improving_edm", "cifar100")
    inner, files = model.comp_model, [tmp_path / f"{index}.pt" for index in range(3)]
    mixing = {"model": inner.policy_net.state_dict(), "bn": inner.bn.state_dict()}
    for content, file in zip((*(part.state_dict() for part in inner.models), mixing), files, strict=True):
        torch.save(content, file)
    loaded = load_zoo_model("cifar100/Linf/Bai2023Improving_edm", weights=files)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert float(loaded.comp_model.alpha_bias) == pytest.approx(0.84)
