"""Upgrades the content of a genotype.json to the current format."""

from collections.abc import Mapping
from typing import Any

FORMAT = 2


def upgrade_genotype(genotype: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the current form of `genotype`. Format 1, of releases up to 0.3.0, always had the full grid."""
    return {"removed_branches": [], **genotype, "format": 2} if genotype["format"] == 1 else genotype
