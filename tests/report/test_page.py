import base64
import csv
import io
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import torchstress as ts
from tests.support.models import classified
from tests.support.pages import AWKWARD, showcase
from torchstress.core.text import eps_text, numeric_columns
from torchstress.report import Table
from torchstress.report.page import write_report
from torchstress.studies.sweep.result import SweepResult


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "srcset", "href")]

    def handle_data(self, data):
        self.texts.append(data)

    def embedded(self, media_type):
        return [base64.b64decode(url.partition(",")[2]) for url in self.sources if url.startswith(f"data:{media_type}")]


@pytest.fixture(scope="module")
def swept():
    model, x, y = classified()
    return ts.sweep(model, x, y, ["blur", "lowlight"], [0, 1, 0.5], attack="fgsm", name="<script>alert(1)</script>")


@pytest.fixture(scope="module")
def written(swept, tmp_path_factory):
    return ts.Result(parts={"sweep": swept, AWKWARD: showcase()}).report(tmp_path_factory.mktemp("page"))


def test_the_page_leads_with_the_verdict_and_ends_with_the_provenance(swept, written):
    texts = Page(written.read_text()).texts
    wanted = [
        swept.verdict()[0],
        "One reason to doubt these numbers",
        "without the attack",
        "accuracy under attack",
        swept.examples()[0].condition,
        swept.provenance["weights_sha256"],
    ]
    rest = iter(texts)
    assert [text for text in wanted if text not in rest] == []  # each is looked for after the one before
    assert "Nothing to show" not in texts


def test_users_text_stays_text(written):
    page = Page(written.read_text())
    assert "script" not in page.tags
    assert all(url.startswith(("data:", "#")) for url in page.sources)
    assert page.texts.count(AWKWARD) > 20
    labels = [element.text for element in ElementTree.fromstring(page.embedded("image/svg")[-1]).iter()]
    assert any("<script>" in label for label in labels if label)


def test_a_formula_as_a_name_stays_text_in_csv(swept, tmp_path):
    named = SweepResult(swept.arrays, axes=swept.axes, metadata={**swept.metadata, "model_name": "=1+1"})
    with named.to_csv(tmp_path / "a.csv").open() as file:
        assert {row["model"] for row in csv.DictReader(file)} == {"'=1+1"}


def test_the_gallery_holds_the_very_pixels(swept, written):
    clean, perturbed = (
        np.asarray(Image.open(io.BytesIO(png))) for png in Page(written.read_text()).embedded("image/png")[:2]
    )
    assert (clean == swept.examples()[0].clean.permute(1, 2, 0).numpy()).all()
    assert (perturbed == swept.examples()[0].perturbed.permute(1, 2, 0).numpy()).all()


def test_a_loaded_result_gives_the_same_bytes_under_any_style(swept, tmp_path):
    import matplotlib as mpl

    first = swept.report(tmp_path / "a.html").read_bytes()
    with mpl.rc_context({"text.usetex": True, "axes.facecolor": "black", "font.size": 30}):
        assert ts.load(swept.save(tmp_path / "saved")).report(tmp_path / "b.html").read_bytes() == first
        assert mpl.rcParams["font.size"] == 30


def test_unprintable_and_foreign_text_does_not_break_the_pictures(tmp_path, recwarn):
    page = Page(showcase("模型\x00\udcff").report(tmp_path).read_text(encoding="utf-8"))
    assert "模型\ufffd\ufffd" in [
        element.text for element in ElementTree.fromstring(page.embedded("image/svg")[0]).iter()
    ]
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]


def test_trust_says_no_more_than_is_known():
    def said(result):
        return " ".join(Page(result._repr_html_()).texts)

    exact = ts.Result(metadata={"is_estimate": False})
    assert "covers only the checks that ran" in said(exact)
    assert "estimates" not in said(exact)
    doubted = ts.Result(metadata={"is_estimate": True, "attack": "pgd"}, findings=[ts.Finding("code", "Seen.", "Do.")])
    both = said(ts.Result(parts={"sound": exact, "shaky": doubted}))
    assert "No reason" not in both
    assert "in shaky" in both
    assert "(pgd) are estimates: a stronger search may find more failures. This concerns shaky." in both


def test_doubts_are_flagged_above_a_long_verdict(tmp_path):
    texts = Page(showcase("word " * 100).report(tmp_path).read_text()).texts
    assert texts.index("One reason to doubt these numbers") < texts.index("word " * 100)


def test_provenance_says_what_is_shared_once_and_what_differs_for_each_part():
    parts = {name: ts.Result(provenance={"seed": 1234, "weights_sha256": name * 8}) for name in "ab"}
    texts = Page(ts.Result(parts=parts)._repr_html_()).texts
    assert [texts.count(text) for text in ("1234", "a" * 8, "b" * 8)] == [1, 1, 1]


def test_the_notebook_fragment_styles_nothing_but_itself():
    style = re.search("<style>(.*)</style>", ts.Result()._repr_html_(), re.DOTALL)[1]
    selectors = re.findall(r"([^{}]+)\{", re.sub(r"/\*.*?\*/|:is\(.*?\)", "", style))
    assert len(selectors) > 50
    assert all(part.strip().startswith((".ts-report", "@media")) for rule in selectors for part in rule.split(","))


def test_a_wrong_path_or_object_is_refused(swept, tmp_path):
    saved = swept.save(tmp_path / "result.safetensors")
    with pytest.raises(ts.InputError, match=r"ends in \.html"):
        swept.report(saved)
    assert ts.load(saved).verdict() == swept.verdict()
    with pytest.raises(ts.InputError, match=r"torchstress\.load"):
        write_report(str(saved), tmp_path)


def test_in_chromium_the_page_is_quiet_offline_and_fits_wide_and_narrow(written):
    playwright = pytest.importorskip("playwright.sync_api")
    executable = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if executable is None:
        pytest.skip("needs Chromium or Chrome on PATH")
    events, requests = [], []
    with playwright.sync_playwright() as driver:
        quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        browser = driver.chromium.launch(executable_path=executable, args=quiet)
        page = browser.new_page(offline=True)
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(written.as_uri())
            page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate("[...document.images].filter(image => !image.naturalWidth).length") == 0
            assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
        assert page.evaluate("document.images.length") > 5
        assert "<script>alert(1)</script> is right on" in page.inner_text("main")
        browser.close()
    assert events == []
    assert {url for url in requests if not url.startswith("data:")} == {written.as_uri()}


def test_only_columns_of_figures_are_set_flush_right():
    rows = [["-2.0 (-8.3 to +4.4)", "0.56", "2.2 Evasion", "never"], ["", "never", "2.3 Poisoning", "never"]]
    assert numeric_columns(Table(list("abcd"), rows)) == [True, True, False, False]


@pytest.mark.parametrize(
    ("eps", "text"), [(8 / 255, "8/255"), (1.6 / 255, "1.6/255"), (0.05, "0.05"), (0.031, "0.031")]
)
def test_eps_is_shown_as_it_was_meant(eps, text):
    assert eps_text(eps) == eps_text(float(np.float32(eps))) == text
