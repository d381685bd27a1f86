"""Rendering templates. All values in an HTML page are escaped."""

import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from sshnn_components.files import write_text

#: By column suffix, with the longer suffixes first.
_UNITS = {
    "l_min_m2": "l/min/m²", "l_min": "l/min", "ml_m2": "ml/m²", "g_m2": "g/m²", "ml_s": "ml/s", "m2": "m²",
    "ml": "ml", "percent": "%", "g": "g", "cm2": "cm²", "mm": "mm", "bpm": "bpm", "points": "points",
}  # fmt: skip
_ABBREVIATIONS = "lv rv la ra ed es edv esv sv ef co ci per pfr bsa asd hd hd95 svc ivc camus sd"
_SPELLINGS = {"iou": "IoU", "edvi": "EDVi", "esvi": "ESVi", "svi": "SVi"} | {
    w: w.upper() for w in _ABBREVIATIONS.split()
}


def format_heading(column: str) -> str:
    """Return the display name of `column`: `lv_ef_percent` is "LV EF (%)"."""
    suffix = next((suffix for suffix in _UNITS if column.endswith(f"_{suffix}")), None)
    text = " ".join(_SPELLINGS.get(word, word) for word in column.removesuffix(f"_{suffix}").split("_"))
    return text[:1].upper() + text[1:] + (f" ({_UNITS[suffix]})" if suffix else "")


def format_measurement(column: str, value: float | str | None) -> str:
    """Format `value` with the number of decimals that suits `column`."""
    return _format_number(value, 2 if column == "bsa_m2" else 0 if column.endswith(("_ml_s", "_bpm")) else 1)


def _insert_line_breaks(name: str) -> Markup:
    """Let `name` wrap after a slash, an underscore or a dot, and nowhere inside a word."""
    return Markup("<wbr>").join(re.split(r"(?<=[/_.])", name))


def _format_number(value: float | str | None, digits: int = 1) -> str:
    return "" if value is None else f"{value:.{digits}f}" if isinstance(value, float) else str(value)


_TEMPLATES = Environment(
    loader=PackageLoader("sshnn_components.outputs.reports"),
    autoescape=lambda name: bool(name and name.endswith(".html")),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "heading": format_heading,
    "number": _format_number,
    "breakable": _insert_line_breaks,
    "markdown": lambda text: re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split())),
}


_TEMPLATES.globals["format_measurement"] = format_measurement


def render_template(template: str, **content: Any) -> str:
    """Return `template` rendered with `content`."""
    return _TEMPLATES.get_template(template).render(**content)


def write_page(path: Path, template: str, **content: Any) -> None:
    """Stream `template`, rendered with `content`, to `path`, so that memory doesn't grow with the page."""
    write_text(path, _TEMPLATES.get_template(template).generate(**content))
