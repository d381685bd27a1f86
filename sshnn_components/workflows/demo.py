"""Writing the demo's phantoms, and its masks and preview."""

import base64
import io
import logging
from pathlib import Path

import torch
from PIL import Image

from sshnn_components.bundle.configs import open_bundle
from sshnn_components.datasets import TrainingDataset
from sshnn_components.datasets.cache import get_cache_directory
from sshnn_components.discovery.catalogue import Catalogue
from sshnn_components.engines import InferenceEngine
from sshnn_components.files import write_atomically
from sshnn_components.workflows.segmentation import segment_catalogue

logger = logging.getLogger(__name__)

_THUMBNAIL_COUNT = 4


def write_demo_phantoms(dataset: TrainingDataset) -> Path:
    """Write the phantoms for `dataset` into the cache, and return their directory."""
    directory = get_cache_directory() / "phantoms" / dataset.grid.kind
    dataset.protocol.write_phantoms(directory, dataset.modality)
    return directory


def write_demo_preview(run_directory: Path, dataset: TrainingDataset, device: torch.device) -> None:
    """Segment the held-out phantoms of `dataset` with the bundle in `run_directory`, and write a preview there."""
    held_out_patients = dataset.split.patients["test"] or dataset.split.patients["validation"]
    records = [prepared.record for prepared in dataset.prepared if prepared.record.patient in held_out_patients]
    engine: InferenceEngine = open_bundle(
        run_directory, output_dir=run_directory / "demo", device=device
    ).get_parsed_content("evaluator")
    segment_catalogue(engine, Catalogue(records), Path(str(dataset.data)))
    previews = (engine.processor.directory.read_preview(record.name) for record in records[:_THUMBNAIL_COUNT])
    tiles = [Image.open(io.BytesIO(base64.b64decode(preview))) for preview in previews]
    mosaic = Image.new("RGB", (sum(tile.width for tile in tiles), tiles[0].height))
    for index, tile in enumerate(tiles):
        mosaic.paste(tile, (index * tile.width, 0))
    with write_atomically(run_directory / "demo/preview.png") as temporary_path:
        mosaic.save(temporary_path)
    logger.info("Look at %s, or open %s.", run_directory / "demo/preview.png", run_directory / "demo/report.html")
