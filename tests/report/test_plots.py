import re
import subprocess
import sys
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import torchstress as ts
from tests.support.models import classified
from tests.support.pages import showcase
from torchstress.report import Curve, Curves, HeatMap, figures, plot_bars, plot_curves, plot_gallery, plot_heat_map
from torchstress.report.drawing import panel_svg
from torchstress.report.palette import Scale, looks


@pytest.fixture(scope="module")
def swept():
    model, x, y = classified()
    return ts.sweep(model, x, y, ["blur", "lowlight"], [0, 1, 0.5], name="net")


def test_the_plots_hold_the_results_own_numbers(swept):
    ax = plot_curves(swept, panel="lowlight").axes[0]
    assert ax.lines[0].get_xdata().tolist() == [0, 0.5, 1]
    assert ax.lines[0].get_ydata().tolist() == swept.accuracy[1, [0, 2, 1]].tolist()
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert set(band.tolist()) == {*swept.interval[0][1].tolist(), *swept.interval[1][1].tolist()}
    np.testing.assert_allclose(plot_heat_map(swept).axes[0].images[0].get_array(), swept.accuracy)
    shown = plot_gallery(swept).axes[1].images[0].get_array()
    np.testing.assert_array_equal(shown, swept.examples()[0].perturbed.permute(1, 2, 0))
    assert [bar.get_width() for bar in plot_bars(showcase("a")).axes[0].patches] == [2, -1, 0]


def test_dollars_and_leading_underscores_stay_text():
    name = r"_a $\frac$"
    drawn = figures(showcase(name))
    assert [title.removeprefix(f"{name}: ") for title in drawn] == ["curves", "heat map", "bars", "gallery"]
    for figure in drawn.values():
        assert figure._repr_png_().startswith(b"\x89PNG")  # as mathtext, the name would not even parse
        assert name in [text.get_text() for text in figure.findobj(Text)]
    assert [text.get_text() for text in drawn[f"{name}: curves"].legends[0].get_texts()] == [name, "b"]


def test_a_name_keeps_its_colour_and_panels_share_their_scale():
    first, second = Curve("a", [1, 10], [0, 1]), Curve("b", [1, 10], [0, 50], joined=False)
    left, right = plot_curves(Curves({"x": [first, second], "y": [second]}, "", "", log_x=True)).axes
    assert left.lines[0].get_color() != left.lines[1].get_color() == right.lines[0].get_color()
    assert (left.get_ylim(), left.get_xscale(), right.lines[0].get_linestyle()) == (right.get_ylim(), "log", "None")


def test_a_name_keeps_its_look_down_the_page_and_no_two_in_a_plot_look_alike():
    def plot(names):
        return Curves({"": [Curve(name, [0], [0]) for name in names]}, "", "")

    first = looks(plot("ab"))
    assert looks(plot("b"), first)["b"] == first["b"]
    earlier = first | looks(plot("c"))  # "a" and "c" have had the same look
    for names in ("cab", "abcdefghijklmnop"):
        assert len(set(looks(plot(names), earlier).values())) == len(names)


def test_plots_go_into_the_callers_axes(swept):
    figure = Figure()
    left, right = figure.subplots(1, 2)
    assert plot_curves(swept, section="accuracy", panel="blur", ax=left) is figure is plot_heat_map(swept, ax=right)
    assert (len(left.lines), len(right.images)) == (1, 1)
    with pytest.raises(ts.InputError, match="blur, lowlight"):
        plot_curves(swept, ax=left)


def test_asking_for_a_plot_that_is_not_there_says_what_is(swept):
    with pytest.raises(ts.InputError, match="Its plots are: curves, heat map, gallery"):
        plot_bars(swept)
    with pytest.raises(ts.InputError, match="Choose from: Accuracy of net"):
        plot_curves(swept, section="Leaderboard")
    with pytest.raises(ts.InputError, match="Did you mean 'blur'"):
        plot_curves(swept, panel="blurr")


@pytest.mark.parametrize("values", [[0, 1], [-1, 3], [-2, -1], [0, 0]])
def test_every_cell_of_a_heat_map_can_be_read(values):
    def luminance(colour):  # as WCAG defines it
        rgb = np.array(mpl.colors.to_rgb(colour))
        return np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4) @ [0.2126, 0.7152, 0.0722]

    scale = Scale.of(HeatMap([values], ["row"], ["a", "b"], "", ""))
    for value in np.linspace(scale.low, scale.high, 101):
        dark, light = sorted(map(luminance, scale.colours(value)))
        assert (light + 0.05) / (dark + 0.05) > 4


def test_matplotlib_is_imported_late_and_pyplot_never(tmp_path):
    program = """
import sys, torchstress.report as report
assert "matplotlib" not in sys.modules
import matplotlib
from tests.support.pages import showcase
before = dict(dict.items(matplotlib.rcParams))
showcase("a").report(sys.argv[1])
report.plot_bars(showcase("a")).savefig(sys.argv[1] + "/bars.pdf")
assert "matplotlib.pyplot" not in sys.modules and dict(dict.items(matplotlib.rcParams)) == before
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, cwd=Path(__file__).parents[2])
    assert (tmp_path / "bars.pdf").read_bytes().startswith(b"%PDF")


def test_a_panel_without_a_second_axis_lines_up_with_the_others():
    curves = [Curve("net", [0, 1], [1, 0])]
    block = Curves({"none": curves, "blur": curves}, "intensity", "y", top_axes={"blur": ("sigma", {0: "0", 1: "3"})})
    plain, with_axis = (panel_svg(block, panel, looks(block), (4, 3)).decode() for panel in block.panels)
    tops = [float(re.search(r'<rect x="[^"]*" y="([^"]*)"', svg)[1]) for svg in (plain, with_axis)]
    assert tops[0] == pytest.approx(tops[1], abs=1)
    assert ">x<" not in plain
