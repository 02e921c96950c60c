"""`import torchstress` imports nothing heavy, and yet any name or stored result can come first."""

import subprocess
import sys
from pathlib import Path

import pytest

import torchstress as ts
from torchstress.core.kinds import MODULES

FRESH = """
import pathlib, sys

def fresh():
    for name in [name for name in sys.modules if name.startswith("torchstress")]:
        del sys.modules[name]
    return __import__("torchstress")

for name in fresh().__all__:
    getattr(fresh(), name)
for file in pathlib.Path(sys.argv[1]).glob("v*/*.*.safetensors"):
    assert fresh().load(file).kind == file.stem
"""


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "torchstress", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "usage: torchstress" in done.stdout
    assert imported & {"torch", "numpy", "torchstress.cli"} == {"torchstress.cli"}


@pytest.mark.slow
def test_any_name_or_stored_result_can_come_first():
    command = [sys.executable, "-c", FRESH, Path(__file__).parent / "formats"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_every_kind_is_listed_with_the_module_that_defines_it():
    package = Path(ts.__file__).parent
    found = {
        line.split('"')[1]: ".".join(path.relative_to(package).with_suffix("").parts)
        for path in package.rglob("*.py")
        for line in path.read_text().splitlines()
        if line.startswith('    kind = "') and "." in line
    }
    assert found.items() <= MODULES.items()
    assert MODULES.keys() - found.keys() == {"vision.robustbench"}  # which is a constant of the gate
