"""Building trainers from a training config plus the settings that depend on the data or the starting model."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser

from sshnn_components.bundle.starting_model import load_starting_weights
from sshnn_components.datasets import TrainingDataset
from sshnn_components.engines import Trainer


@dataclass(frozen=True)
class TrainerBuilder:
    """Each call instantiates new components, so that no two trainers have state in common.

    Args:
        config: the content of train.json, with the user's overlays and overrides.
        init_from: the bundle whose weights the networks start with.
        overrides: values or instances by config id, applied to `config`.
    """

    config: Mapping[str, Any]
    init_from: Path | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def add_overrides(self, overrides: Mapping[str, Any]) -> "TrainerBuilder":
        """Return a builder that also applies `overrides`."""
        return replace(self, overrides={**self.overrides, **overrides})

    def build_dataset(self) -> TrainingDataset:
        """Instantiate `train::dataset`."""
        return self._create_parser().get_parsed_content("train::dataset")

    def build_trainer(self, dataset: TrainingDataset) -> Trainer:
        """Instantiate `train::trainer` on `dataset`, with the starting weights in the student and the teacher."""
        parser = self.add_overrides({"train::dataset": dataset, "anatomy": dataset.anatomy})._create_parser()
        torch.manual_seed(dataset.seed)
        if self.init_from:
            load_starting_weights(self.init_from, parser.get_parsed_content("network_def"), dataset.anatomy)
        return parser.get_parsed_content("train::trainer")

    def _create_parser(self) -> ConfigParser:
        parser = ConfigParser(copy.deepcopy(self.config))
        parser.update(dict(self.overrides))
        return parser
