"""Draws the report's figures as SVG that can stand inside the page, or in a file."""

import io
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from cite_megatron.dataset.arms import AWARE, UNAWARE
from cite_megatron.progress import printable
from cite_megatron.report.measures import MEANS, Contrast, MeasureSet
from cite_megatron.report.wording import Label, contrast_name, label_of

Metrics = Sequence[Mapping[str, Any]]

# Okabe and Ito's colours, which the colour-blind can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#f0e442")
_GREY = "#6b747d"
_LEVEL_STYLES = ("--", "-.")
_COLUMNS = 3
_CURVE_POINTS = 400
_NAME_CHARACTERS = 36
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "cite-megatron",  # ids are otherwise random
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.h_pad": 0.1,
}


def forest(measures: MeasureSet) -> str:
    """The paper's tasks share a unit, so a panel holds one comparison; otherwise it holds one measure."""
    names, contrasts = list(measures.questions), measures.contrasts

    def by_contrast(axes: Axes, index: int) -> None:
        contrast = contrasts[index]
        for row, name in enumerate(names):
            _interval(axes, row, name, contrast)
        _label_rows(
            axes, contrast_name(contrast), [label_of(name).title for name in names], label_of(names[0])
        )

    def by_measure(axes: Axes, index: int) -> None:
        name = names[index]
        for row, contrast in enumerate(contrasts):
            _interval(axes, row, name, contrast)
        _label_rows(axes, label_of(name).title, [contrast_name(each) for each in contrasts], label_of(name))

    if measures.benchmarks:
        return _panels(len(contrasts), 1.25 + 0.22 * len(names), by_contrast, sharex=True, sharey=True)
    return _panels(len(names), 1.25 + 0.22 * len(contrasts), by_measure, sharey=True)


def scores(measures: MeasureSet) -> str:
    """Of the headline."""
    name = measures.headline
    label = label_of(name)

    def draw(axes: Axes, _: int) -> None:
        for row, (arm, estimates) in enumerate(measures.estimates.items()):
            found, colour = estimates[name], _COLOURS[0] if arm == AWARE.name else _GREY
            axes.plot(
                label.factor * np.array([found.low, found.high]), [row, row], color=colour, linewidth=1.4
            )
            axes.plot(label.factor * np.array(found.seeds), [row] * len(found.seeds), "|", color=colour)
            axes.plot(label.factor * found.value, row, "o", color=colour)
        arms = list(map(_short, measures.estimates))
        axes.set_yticks(range(len(arms)), arms)
        axes.set(title=_short(label.title), xlabel=_axis(label), ylim=(len(arms) - 0.4, -0.6))
        _legend(axes, _levels(axes.axvline, measures, name).items())
        axes.autoscale_view()  # or a level at the edge would lie on the axis

    return _panels(1, 1.1 + 0.22 * len(measures.estimates), draw)


def curve(measures: MeasureSet) -> str:
    """Each measure against the tokens of training, the headline first."""
    names = list(dict.fromkeys([measures.headline, *measures.questions]))
    colours = _colours(measures.curve)
    keys = {arm: Line2D([], [], color=colour, marker=".") for arm, colour in colours.items()}
    levels: dict[str, Line2D] = {}

    def draw(axes: Axes, index: int) -> None:
        name, label = names[index], label_of(names[index])
        for arm, points in measures.curve.items():
            tokens, found = [point.tokens for point in points], (point.estimates[name] for point in points)
            values, low, high = (
                label.factor * np.array([(each.value, each.low, each.high) for each in found]).T
            )
            axes.fill_between(tokens, low, high, color=colours[arm], alpha=0.15, linewidth=0)
            axes.plot(tokens, values, color=colours[arm], linewidth=1.4, marker=".")
        levels.update(_levels(axes.axhline, measures, name))
        axes.autoscale_view()
        axes.set(title=_short(label.title), xlabel="tokens", ylabel=_axis(label))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if index == len(names) - 1:
            _legend(axes, [*keys.items(), *levels.items()])

    return _panels(len(names), 2.6, draw)


def training(runs: Mapping[str, Sequence[Metrics]]) -> str:
    """`runs` holds each arm's seeds."""
    titles = {"loss": "Training loss", "heldout_loss": "Held-out loss", "label_accuracy": "Label accuracy"}
    lines = [line for seeds in runs.values() for metrics in seeds for line in metrics]
    keys = [key for key in titles if any(line.get(key) is not None for line in lines)]
    colours = _colours(runs)

    def draw(axes: Axes, index: int) -> None:
        key = keys[index]
        for arm, seeds in runs.items():
            for metrics in seeds:
                if points := [(line["step"], line[key]) for line in metrics if line.get(key) is not None]:
                    bins = np.array_split(np.array(points, float), min(len(points), _CURVE_POINTS))
                    steps, values = np.array([each.mean(0) for each in bins]).T
                    marker = "." if len(bins) < 30 else ""
                    axes.plot(steps, values, linewidth=1.2, color=colours[arm], marker=marker)
        better = "higher is better" if key == "label_accuracy" else "nats (lower is better)"
        axes.set(title=titles[key], xlabel="step", ylabel=better)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if index == 0:
            _legend(axes, [(arm, Line2D([], [], color=colour)) for arm, colour in colours.items()])

    return _panels(len(keys), 2.8, draw) if keys else ""


def similarity(summary: Mapping[str, Any]) -> str:
    def draw(axes: Axes, _: int) -> None:
        for colour, (kind, found) in zip(_COLOURS, summary["kinds"].items(), strict=False):
            shares = 100 * np.array(found["histogram"]) / max(1, sum(found["histogram"]))
            axes.stairs(shares, summary["bin_edges"], color=colour, linewidth=1.4, label=kind)
        used = np.flatnonzero(np.sum([found["histogram"] for found in summary["kinds"].values()], axis=0))
        edges = summary["bin_edges"]
        axes.set(xlabel="similarity", ylabel="% of pairs", xlim=(edges[used[0]], edges[used[-1] + 1]))
        axes.legend()

    return _panels(1, 2.8, draw)


def _colours(arms: Iterable[str]) -> dict[str, str]:
    """In an order of their own, so that an arm has one colour in all the plots."""
    ordered = sorted(arms, key=lambda arm: (arm != AWARE.name, arm != UNAWARE.name, arm))
    return dict(zip(ordered, itertools.cycle(_COLOURS)))


def _axis(label: Label) -> str:
    unit = "accuracy, %" if label.factor == 100 else label.unit
    return f"{unit} ({'lower' if label.lower_is_better else 'higher'} is better)"


def _levels(line: Callable[..., Line2D], measures: MeasureSet, name: str) -> dict[str, Line2D]:
    """Draws the baselines and chance, where the measure has them."""
    levels = {
        baseline: (found[name].value, style)
        for (baseline, found), style in zip(measures.baselines.items(), _LEVEL_STYLES, strict=False)
        if name in found
    }
    if name in measures.chance:
        levels["chance"] = measures.chance[name], ":"
    return {
        level: line(label_of(name).factor * value, color="black", linewidth=0.8, linestyle=style, zorder=1)
        for level, (value, style) in levels.items()
    }


def _legend(axes: Axes, keys: Iterable[tuple[str, Line2D]]) -> None:
    if named := list(keys):
        names, lines = zip(*named, strict=True)
        axes.figure.legend(lines, map(_short, names), loc="outside right upper")


def _interval(axes: Axes, row: int, name: str, contrast: Contrast) -> None:
    factor, found, told = label_of(name).factor, contrast.differences[name], contrast.told(name)
    colour = _COLOURS[0] if told else _GREY
    if math.isfinite(found.low):
        axes.plot([found.low * factor, found.high * factor], [row, row], color=colour, linewidth=1.4)
    face = colour if told else "white"
    axes.plot(found.value * factor, row, "D" if name in MEANS else "o", color=colour, markerfacecolor=face)


def _label_rows(axes: Axes, title: str, rows: list[str], label: Label) -> None:
    axes.axvline(0, color="black", linewidth=0.7, zorder=0)
    axes.set_yticks(range(len(rows)), [_short(row) for row in rows])
    better = "← the first arm is better" if label.lower_is_better else "the first arm is better →"
    axes.set(title=_short(title), xlabel=f"difference, {label.unit}\n{better}", ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.tick_params(axis="x", labelbottom=True)


def _short(name: str) -> str:
    half = _NAME_CHARACTERS // 2
    return printable(name if len(name) <= _NAME_CHARACTERS else f"{name[:half]}…{name[-half:]}")


def _panels(count: int, row_inches: float, draw: Callable[[Axes, int], None], **sharing: Any) -> str:
    columns, rows = min(count, _COLUMNS), math.ceil(count / _COLUMNS)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser sets the text, in its own fonts
        figure = Figure(figsize=(3.3 + 2.5 * columns, row_inches * rows), layout="constrained")
        for index, axes in enumerate(figure.subplots(rows, columns, squeeze=False, **sharing).flat):
            if index < count:
                draw(axes, index)
            else:
                axes.remove()
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    # Each figure numbers its groups from 1, and a page may hold an id only once.
    return re.sub(r'<g id="[\w.]+_\d+"', "<g", svg[svg.index("<svg") :])
