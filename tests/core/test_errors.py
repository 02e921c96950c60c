import shlex
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from torchstress.core.errors import MissingExtraError, require


def test_a_missing_package_gives_a_command_that_needs_no_clone():
    with pytest.raises(MissingExtraError, match="'detection' extra: pip install ") as caught:
        require("no_such_package", "detection")
    extras = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert set(shlex.split(str(caught.value).partition("pip install")[2])) == set(
        extras["optional-dependencies"]["detection"]
    )


def test_a_copy_that_was_never_installed_names_the_clone(monkeypatch):
    monkeypatch.setattr(metadata, "requires", lambda name: metadata.distribution("no-such-distribution"))
    with pytest.raises(MissingExtraError, match=r'pip install "\.\[audio\]" in a clone'):
        require("no_such_package", "audio")


def test_a_package_built_for_another_torch_is_told_from_a_missing_one(tmp_path, monkeypatch):
    (tmp_path / "mismatched.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MissingExtraError, match=r"undefined symbol.*your version of torch"):
        require("mismatched", "audio")
