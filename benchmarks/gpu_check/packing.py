"""The packages and data that a typical GPU machine lacks, in one small folder."""

import os
import shutil
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[2]
LIMIT = 40_000_000
TYPICAL = (
    *("torch", "torchvision", "torchaudio", "timm", "transformers", "lightning", "triton", "safetensors", "numpy"),
    *("scipy", "pandas", "matplotlib", "scikit-learn", "pytest", "pytest-xdist", "hypothesis"),
)
_FOR_TESTS = ("gymnasium",)
_MODEL = ("robust_models/cifar10_resnet4b.safetensors", "robust_models/LICENSE.alpha-beta-CROWN.txt")
_DATA = ("cifar10_test.npz", *_MODEL, "imagenet_sample")
# Compiled modules fit one Python only. The rest is AutoAttack's example weights, and Gymnasium's pictures.
_LEFT_OUT_FOLDERS, _LEFT_OUT_SUFFIXES = {"..", "__pycache__", "examples", "img", "font"}, {".so", ".pyd", ".png"}


def _with_requirements(names, *, beyond=()):
    """The installed distributions `names`, and all that they need except by way of `beyond`."""
    found, waiting = {}, list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found and name not in beyond:
            try:
                found[name] = metadata.distribution(name)
            except metadata.PackageNotFoundError:
                continue
            needs = map(Requirement, found[name].requires or ())
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found


def pack(folder):
    own = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = [canonicalize_name(Requirement(line).name) for line in (*own, *_FOR_TESTS)]
    # What the other typical packages bring along changes with their versions.
    needed, typical = _with_requirements(wanted, beyond=TYPICAL), _with_requirements(["torch", "matplotlib"])
    shared = Path(os.environ.get("TORCHSTRESS_SHARED", ROOT.parent / "shared"))
    if absent := [name for name in wanted if name not in (*needed, *TYPICAL)]:
        sys.exit(f"{', '.join(absent)} must be installed to be packed. Run scripts/setup dev.")
    if absent := [name for name in _DATA if not (shared / "data" / name).exists()]:
        sys.exit(f"{shared / 'data'} lacks {', '.join(absent)}. Set TORCHSTRESS_SHARED to the folder above them.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        sys.exit(f"{folder} is not an empty folder. Name a new one.")
    packed = sorted(needed.keys() - typical.keys())
    copies = {
        folder / "packages" / file: file.locate()
        for name in packed
        for file in needed[name].files
        if not _LEFT_OUT_FOLDERS & set(file.parts) and file.suffix not in _LEFT_OUT_SUFFIXES
    }
    for path in (shared / "data" / name for name in _DATA):
        copies |= {folder / "shared" / file.relative_to(shared): file for file in (path, *path.rglob("*"))}
    copies = {target: source for target, source in copies.items() if source.is_file()}
    if (size := sum(source.stat().st_size for source in copies.values())) >= LIMIT:
        sys.exit(f"The folder would take {size / 1e6:.1f} MB, and the limit is {LIMIT / 1e6:g}.")
    for target, source in copies.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    print(f"Packed {', '.join(packed)} and data: {size / 1e6:.1f} MB. Run scripts/gpu-check --from {folder}")
    return 0


def use(folder, *, alone):
    """Take packages and data from `folder`. With `alone`, hide all that neither it nor a typical machine has."""
    if not (packages := folder / "packages").is_dir():
        sys.exit(f"{folder} was not made by scripts/gpu-check --pack.")
    own = [str(packages)]
    sys.path[:0] = own
    sys.dont_write_bytecode = True  # the folder stays as small as it was packed
    path = os.pathsep.join(filter(None, [*own, os.environ.get("PYTHONPATH")]))
    os.environ.update(PYTHONPATH=path, PYTHONDONTWRITEBYTECODE="1", TORCHSTRESS_SHARED=str(folder / "shared"))
    if alone:
        packed = {canonicalize_name(found.name) for found in metadata.distributions(path=own)}
        present = {"torchstress", *packed, *_with_requirements(TYPICAL)}
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        for module, owners in metadata.packages_distributions().items():
            is_ours = module in ("tests", "benchmarks") or module in sys.stdlib_module_names
            if not is_ours and present.isdisjoint(map(canonicalize_name, owners)):
                sys.modules.setdefault(module, None)
