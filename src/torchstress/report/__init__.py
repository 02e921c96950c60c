"""The HTML report, its plots as matplotlib figures, and the blocks that a study's sections are made of."""

from torchstress.core.sections import Bars, Curves, HeatMap, Section
from torchstress.core.sections import Curve as Curve
from torchstress.core.sections import Example as Example
from torchstress.core.sections import Facts as Facts
from torchstress.core.sections import Gallery as Gallery
from torchstress.core.sections import Table as Table
from torchstress.report.plots import figures, plot_bars, plot_curves, plot_gallery, plot_heat_map

__all__ = [
    "Bars",
    "Curves",
    "HeatMap",
    "Section",
    "figures",
    "plot_bars",
    "plot_curves",
    "plot_gallery",
    "plot_heat_map",
]
