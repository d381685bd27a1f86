"""The Python interface: loading, training, fine-tuning, evaluating and running a model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import monai.bundle

from sshnn_components.bundle.configs import is_demo, open_bundle, read_metadata
from sshnn_components.bundle.installation import find_bundle, list_shipped_bundles
from sshnn_components.datasets import InferenceDataset
from sshnn_components.discovery.scan_record import ScanRecord
from sshnn_components.discovery.scans import discover_scans_in_paths
from sshnn_components.errors import InputError, find_cause, prefix_errors, raise_if_errors
from sshnn_components.inference.segmenter import Segmentation, Segmenter
from sshnn_components.io import read_scan
from sshnn_components.outputs.scan_files import digest_voxels
from sshnn_components.parallel import map_in_threads
from sshnn_components.protocols import ScanResult
from sshnn_components.workflows.result import Result, ScanArrays, extract_arrays
from sshnn_components.workflows.unsaved_images import UnsavedImages


@dataclass(frozen=True, repr=False)
class Model:
    """A trained model, from `load_bundle`, `train_bundle` or `Model.fine_tune`."""

    segmenter: Segmenter

    @property
    def root(self) -> Path:
        """The directory of the model's bundle."""
        return Path(self.segmenter.bundle_root)

    @property
    def structures(self) -> dict[str, int]:
        """The label value of each structure, in class order. Class 0 is the background."""
        return {structure.name: structure.value for structure in self.segmenter.anatomy.structures}

    def __repr__(self) -> str:
        network = self.segmenter.network
        parameter_count = sum(parameter.numel() for parameter in network.parameters())
        lines = [
            f"Model for {self.segmenter.protocol.title}" + (" (DEMO, trained on phantoms)" * is_demo(self.root)),
            f"bundle: {self.root}",
            "structures: " + ", ".join(f"{name} = {value}" for name, value in self.structures.items()),
            f"network: {type(network).__name__}, {parameter_count:,} parameters",
            f"device: {next(self.segmenter.model.parameters()).device}",
        ]
        return "\n  ".join(lines)

    def segment(self, scans: Any, spacing: Sequence[float] | None = None, *, probabilities: bool = False) -> Result:
        """Segment and measure `scans`. Nothing is written.

        Args:
            scans: a path, a list of paths, an image, or one patient's images by phase and view, such as
                `{"ED": first, "ES": second}`. An image is a nibabel or SimpleITK image, a MetaTensor, or an array with
                the axes (x, y[, slice[, time]]), or (width, depth[, time]) for an echo.
            spacing: the size in mm of an array's spatial axes. Without it an echo is uncalibrated.
            probabilities: whether to fill `Result.probabilities`, which takes 4 bytes per voxel and class.
        """
        result = self._create_result(scans, spacing)

        def segment_scan(record: ScanRecord) -> tuple[str, Segmentation, ScanResult, ScanArrays]:
            image = result.unsaved_images and result.unsaved_images.images[record.name]
            with prefix_errors(record.source):
                scan = image.scan if image else read_scan(record.source)
                segmentation = self.segmenter(scan, probabilities, record.phase_frames)
            arrays = extract_arrays(record, scan, segmentation, self.segmenter.anatomy)
            return (
                digest_voxels(scan),
                segmentation,
                self.segmenter.measure_scan(segmentation, scan, record),
                arrays.restore_layout(image.restore_layout) if image else arrays,
            )

        for digest, segmentation, scan_result, arrays in map_in_threads(segment_scan, result.catalogue.scans):
            result.segmentations[digest] = segmentation
            result.scan_results.append(scan_result)
            result.masks |= arrays.masks
            result.probabilities |= arrays.probabilities
        return result

    def evaluate(
        self, dataset_dir: str | Path, output_dir: str | Path | None = None, **settings: Any
    ) -> dict[str, Any]:
        """Run the bundle's evaluate.json, and return the content of summary.json.

        Args:
            dataset_dir: the labelled scans.
            output_dir: where to write metrics.csv, summary.json and report.html. By default they are discarded.
            settings: the command's other overrides, such as `split="all"`.
        """
        with TemporaryDirectory() as temporary_directory:
            paths = {"dataset_dir": Path(dataset_dir), "output_dir": Path(output_dir or temporary_directory)}
            return _run_config(self.root / "configs/evaluate.json", self._get_device_setting() | paths | settings)[-1]

    def fine_tune(
        self, dataset_dir: str | Path, output_dir: str | Path, *, reviewed: str | Path | None = None, **settings: Any
    ) -> "Model":
        """Run the training command with this model as `init_from`, and return the new model. This one is unchanged.

        Args:
            dataset_dir: the scans, with their labels unless `reviewed` is given.
            output_dir: the run directory, which becomes the new model's bundle.
            reviewed: an output directory of inference, whose accepted cases are the labels.
            settings: the command's other overrides, such as `max_minutes=5`.
        """
        paths = {"init_from": self.root} | ({} if reviewed is None else {"reviewed": Path(reviewed)})
        settings = self._get_device_setting() | paths | settings
        return train_bundle(find_source_bundle(self.root), dataset_dir, output_dir, **settings)

    def _get_device_setting(self) -> dict[str, Any]:
        return {"device": self.segmenter.device and str(self.segmenter.device)}

    def _create_result(self, scans: Any, spacing: Sequence[float] | None) -> Result:
        """Return a `Result` that lists the scans of `scans`, and has no masks yet."""
        protocol, is_path = self.segmenter.protocol, isinstance(scans, str | os.PathLike)
        is_path_list = isinstance(scans, list | tuple) and all(isinstance(item, str | os.PathLike) for item in scans)
        if not (is_path or is_path_list):
            images = UnsavedImages.convert_images(scans, spacing, protocol.geometry.has_slices)
            return Result(self.segmenter, images.build_catalogue(), Path(), images)
        if spacing is not None:
            raise InputError("spacing is for arrays. A file's comes from its header.")
        if is_path:
            dataset = InferenceDataset(scans)
            catalogue, base_directory = dataset.discover_scans(protocol.series_selection), dataset.base_directory
        else:
            catalogue, base_directory = discover_scans_in_paths(list(map(Path, scans)), protocol.series_selection)
        raise_if_errors(f"{scans if is_path else 'Some scans'} can't be read:", catalogue.errors)
        return Result(self.segmenter, catalogue, base_directory)


def load_bundle(root: str | Path, device: str | None = None) -> Model:
    """Load a run's directory, any bundle with weights, or a shipped one by its name, such as "acdc_ssl".

    A config can run code, so load only those that you trust.

    Args:
        root: the directory or the name.
        device: default: CUDA if it is available.
    """
    segmenter: Segmenter = open_bundle(find_bundle(root).absolute(), device=device).get_parsed_content("segmenter")
    segmenter.load_model()
    return Model(segmenter)


def train_bundle(root: str | Path, dataset_dir: str | Path, output_dir: str | Path, **settings: Any) -> Model:
    """Run a bundle's train.json, and return the trained model. An interrupted run resumes.

    Args:
        root: the bundle's directory, or a shipped one's name.
        dataset_dir: the scans and labels.
        output_dir: the run directory, which becomes the model's bundle.
        settings: the command's other overrides, such as `labelled=7`. `config_file` replaces train.json.
    """
    if settings.get("fold") == "all":
        raise InputError("fold='all' trains one model per fold. Pass one fold number, or use monai.bundle.run.")
    bundle_root = find_bundle(root)
    read_metadata(bundle_root)
    paths = {"dataset_dir": Path(dataset_dir), "output_dir": Path(output_dir)}
    _run_config(bundle_root / "configs/train.json", paths | settings)
    return load_bundle(output_dir, settings.get("device"))


def find_source_bundle(root: Path) -> Path:
    """Return the shipped bundle that the run in `root` was trained with, or `root` if there is none.

    Its train.json is the one to fine-tune with: a run's own repeats that run's `labelled`, `fold` and budget.
    """
    name = read_metadata(root).get("name")
    return next((bundle for bundle in list_shipped_bundles() if bundle.name == name), root)


def _run_config(config_path: Path, settings: dict[str, Any]) -> list[Any]:
    """Do what `monai.bundle.run` does, and return the values of the config's `run` expressions.

    An `InputError` is raised as itself, and not as the cause of MONAI's `RuntimeError`.
    """
    try:
        return monai.bundle.create_workflow(**{"config_file": str(config_path)} | settings).run()
    except RuntimeError as error:
        if cause := find_cause(error, lambda cause: isinstance(cause, InputError)):
            raise cause from None
        raise
