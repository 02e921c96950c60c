"""The Python blocks of the README and of each page run in order, on small stand-ins for a model and its data."""

import re
from pathlib import Path

import pytest
import torch

from tests.support.manual import stand_ins

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text("utf-8"))
]


@pytest.mark.filterwarnings("ignore::torchstress.TorchstressWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    with torch.random.fork_rng([]), stand_ins(page.stem) as names:
        for block in BLOCK.finditer(text):
            # Blank lines in front, so that a traceback shows the line of the page.
            code = compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec")
            if not block[1].startswith("# Needs "):
                exec(code, names)
        for name, value in names.items():
            if name.startswith("test_"):
                value()
