import ast
from pathlib import Path

import pytest
import torch
from torch import nn

import torchstress
from torchstress.runtime import compat

SOURCE = Path(torchstress.__file__).parent


def private_names(path):
    """Names with one leading underscore that a file reads from other objects, imports, or spells as text."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" and ast.unparse(node.value) != "self":
            yield node.attr, ast.unparse(node.value)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value, ""
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
                yield from ((part, next(filter(None, parts))) for part in parts)


def is_private(name):
    return name.isidentifier() and name.startswith("_") and not name.endswith("_")


THEIRS = {name for name, _ in private_names(Path(compat.__file__))} | {*dir(nn.Module()), *dir(torch.Tensor)}


def trespasses(path):
    for name, owner in private_names(path):
        if is_private(name) and (name in THEIRS or owner.partition(".")[0] in ("torch", "dist", "nn", "pl", "trainer")):
            yield name


def test_private_apis_of_torch_and_lightning_are_used_in_one_file():
    found = {str(path.relative_to(SOURCE)): set(trespasses(path)) for path in SOURCE.rglob("*.py")}
    assert [name for name, used in found.items() if used] == ["runtime/compat.py"]


@pytest.mark.parametrize(
    "line", ["m._modules", "getattr(m, '_orig_mod')", "torch._C.f()", "from torch._dynamo import f", "trainer._f"]
)
def test_the_guard_sees_each_way_of_using_one(tmp_path, line):
    (tmp_path / "module.py").write_text(line)
    assert list(trespasses(tmp_path / "module.py"))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("wrap", [lambda model: model, torch.jit.script])
def test_the_quick_walks_give_what_torch_gives(wrap):
    twice, tied = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
    tied.weight = twice.weight
    model = wrap(nn.Sequential(nn.Sequential(nn.ReLU(), twice), tied, twice, nn.BatchNorm1d(2)))
    assert list(map(id, compat.modules(model))) == list(map(id, model.modules()))
    assert list(map(id, compat.parameters(compat.modules(model)))) == list(map(id, model.parameters()))
