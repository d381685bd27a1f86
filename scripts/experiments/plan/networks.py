"""Experiments on CAMUS: the architecture search, and the parts of SSHNN."""

from dataclasses import replace
from typing import Any

from scripts.commands import BUNDLES, REPOSITORY
from scripts.experiments.experiment import EQUAL_BUDGET, THREE, Experiment
from scripts.experiments.plan import echo
from scripts.experiments.plan.echo import plan_ablation, plan_echo

_SHIPPED = BUNDLES / "camus_retrain/models/genotype.json"
_SEARCHED_CELL = REPOSITORY / "docs/experiments/searched_genotype.json"  # from 800 steps without prune_grid
_SEARCHED = BUNDLES / "camus_retrain/models/searched_genotype.json"  # from the experiment net_search
_SHORT: dict[str, Any] = {"grid::size": 64, "train::trainer::max_cpu_minutes": 1}


def _plan_pruned_stage(title: str, name: str, start: str | None = None, **settings: object) -> Experiment:
    """Return the experiment `name`, a stage of the shipped weights' recipe, with the searched genotype."""
    stage = echo.GROUPS["camus"][name]
    return replace(stage, title=title, start=start, settings=stage.settings | {"genotype": _SEARCHED} | settings)


GROUPS: dict[str, dict[str, Experiment]] = {
    "search": {
        "net_search": Experiment(
            "64×64: the search's supernet",
            "camus_search",
            EQUAL_BUDGET | {"train::trainer::max_cpu_minutes": 6, "grid::size": 64},
        ),
        "net_default": plan_echo("The shipped weights' genotype", "mean_teacher", seeds=THREE, genotype=_SHIPPED),
        "net_searched": plan_echo("Searched cell, full grid", "mean_teacher", seeds=THREE, genotype=_SEARCHED_CELL),
        "net_pruned": plan_echo("Searched cell and grid", "mean_teacher", seeds=THREE, genotype=_SEARCHED),
        "net_random": plan_echo("Random cells, full grid", "mean_teacher", "random_genotype", seeds=THREE),
        "net_unet": plan_echo("U-Net", "mean_teacher", "unet", seeds=THREE),
        "net_short_pruned": plan_echo("64×64: searched cell and grid", genotype=_SEARCHED, **_SHORT),
        "net_short_shipped": plan_echo("64×64: the shipped weights' genotype", genotype=_SHIPPED, **_SHORT),
        "net_short_unet": plan_echo("64×64: U-Net", "unet", **_SHORT),
        "net_pruned_varied": _plan_pruned_stage("Searched cell and grid, varied", "camus_varied", max_steps=24000),
        "net_pruned_final": _plan_pruned_stage("Then fine-tuned", "camus_shipped", start="net_pruned_varied"),
    },
    "architecture": {
        "net_paper": plan_ablation("The paper's network", seeds=THREE),
        "net_scalar_fusion": plan_ablation("Scalar fusion", "scalar_fusion"),
        "net_concat_decoder": plan_ablation("No transformer decoder", "concat_decoder"),
        "net_size_m": plan_ablation("Size M", "size_m"),
        "net_size_l": plan_ablation("Size L", "size_l"),
        "net_filters_4": plan_ablation("F = 4", "filters_4"),
        "net_filters_12": plan_ablation("F = 12", "filters_12"),
    },
}
