"""Plots, each returned as a data URI of an SVG."""

import base64
import io
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from sshnn_components.networks import Genotype

Colour = tuple[int, ...]

_STYLE = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


@contextmanager
def _create_axes(width: float = 4.8, height: float = 3.0) -> Iterator[Any]:
    import matplotlib  # slow to import, and inference draws no plots
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        yield Figure((width, height), layout="constrained").subplots()


def _encode_data_uri(axes: Any) -> str:
    axes.figure.savefig(stream := io.BytesIO(), format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()


def plot_history(rows: Sequence[Mapping[str, Any]], columns: Mapping[str, str], colours: Mapping[str, Colour]) -> str:
    """Plot history `rows` against the step. `columns` maps each column to its label, and `colours` labels to RGB."""
    with _create_axes() as axes:
        for column, label in columns.items():
            points = [(row["step"], row[column]) for row in rows if row.get(column) is not None]
            colour = np.divide(colours[label], 255) if label in colours else None
            axes.plot(*zip(*points, strict=True), marker="o" if len(points) < 20 else None, markersize=4, color=colour)
        axes.set_xlabel("Step")
        axes.grid(alpha=0.25)
        if len(columns) > 1:
            axes.figure.legend(axes.lines, list(columns.values()), loc="outside right center", frameon=False)
        return _encode_data_uri(axes)


def compute_limits_of_agreement(errors: np.ndarray) -> tuple[float, float]:
    """Return the 95 % limits of agreement of two or more `errors`: their mean ± 1.96 standard deviations."""
    half_width = 1.96 * errors.std(ddof=1)
    return errors.mean() - half_width, errors.mean() + half_width


def draw_bland_altman(axes: Any, pairs: Sequence[tuple[float, float]], label: str) -> None:
    """Draw the Bland–Altman plot of (predicted, expected) `pairs` on matplotlib's `axes`, with the title `label`."""
    predicted, expected = np.transpose(pairs)
    errors = predicted - expected
    axes.scatter((predicted + expected) / 2, errors, s=14)
    axes.axhline(errors.mean(), color="0.2", linewidth=1)
    for limit in compute_limits_of_agreement(errors) if len(errors) > 1 else ():
        axes.axhline(limit, color="0.4", linewidth=1, linestyle="--")
    axes.set_title(textwrap.fill(label, 42), fontsize=9)
    axes.set(xlabel="Mean of model and reference", ylabel="Model − reference")


def plot_bland_altman(pairs: Sequence[tuple[float, float]], label: str) -> str:
    """Return the Bland–Altman plot of (predicted, expected) `pairs`, with the title `label`."""
    with _create_axes(3.7, 2.8) as axes:
        draw_bland_altman(axes, pairs, label)
        return _encode_data_uri(axes)


def plot_dice_by_structure(scores: Mapping[str, Sequence[float]], colours: Sequence[Colour]) -> str:
    """Return a strip plot of each structure's Dice `scores`, in its RGB colour from `colours`."""
    with _create_axes(7, 0.8 + 0.4 * len(scores)) as axes:
        for row, values in enumerate(scores.values()):
            heights = row + np.linspace(-0.2, 0.2, len(values))
            axes.scatter(values, heights, s=16, color=np.divide(colours[row], 255), edgecolors="0.3", linewidths=0.3)
        axes.set_yticks(range(len(scores)), list(scores))
        axes.set(xlabel="Dice of each image", ylim=(len(scores) - 0.5, -0.5))
        axes.grid(axis="x", alpha=0.25)
        return _encode_data_uri(axes)


def plot_cell(genotype: Genotype) -> str:
    """Plot the cell of `genotype` as a row of nodes, with each block's first edge above and its second below."""
    blocks = genotype["blocks"]
    names = ["last\nlayer", "layer\nbefore", *(f"block\n{index + 1}" for index in range(len(blocks)))]
    with _create_axes(9.6, 3.6) as axes:
        for target, edges in enumerate(blocks, 2):
            for sign, edge in zip((1, -1), edges, strict=True):
                span, angles = target - edge["source"], np.linspace(np.pi, 0, 40)
                centre, height = target - span / 2, sign * (0.35 + 0.25 * span)
                axes.plot(centre + span / 2 * np.cos(angles), height * np.sin(angles), color=f"C{target - 2}")
                box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
                axes.text(centre, height, edge["operation"], ha="center", va="center", color=f"C{target - 2}", bbox=box)
        for index, name in enumerate(names):
            box = {"boxstyle": "round", "facecolor": "white", "edgecolor": f"C{index - 2}" if index > 1 else "0.4"}
            axes.text(index, 0, name, ha="center", va="center", bbox=box)
        axes.set_xlim(-0.5, len(names) - 0.5)
        axes.set_axis_off()
        return _encode_data_uri(axes)
