"""A baseline: the training script that a MONAI user would write, with per-sample transforms and a DataLoader.

    python -m scripts.baselines.monai_training mri|echo|volumes|published DATA STEPS WORKERS

The first three train this project's networks on its crops, in its precision, with equivalent augmentation. "published"
is the U-Net recipe of the semi-supervised literature. It prints the preparation time in seconds, and the images per
second.
"""

import copy
import multiprocessing
import sys
import time
from itertools import islice
from pathlib import Path

import torch
from monai import transforms as t
from monai.bundle import create_workflow
from monai.data import CacheDataset, DataLoader, Dataset
from monai.losses import DiceCELoss
from monai.networks.nets import BasicUNet
from torch.utils.data import RandomSampler

from scripts.commands import BUNDLES
from sshnn_components.datasets.splits import split_data_set
from sshnn_components.devices import get_autocast_context, has_bfloat16

KEYS, MODES = ("image", "label"), ("bilinear", "nearest")
_BUNDLE_NAMES = {"mri": "acdc_ssl", "echo": "camus_retrain", "volumes": "mmwhs_ssl"}


def load_samples(data_directory: Path, recipe: str) -> list[dict[str, torch.Tensor]]:
    """Return every labelled slice or volume in `data_directory`, resampled for `recipe` and held in memory."""
    records = [
        record
        for record in split_data_set(data_directory)[0].scans
        if record.label_path and "sequence" not in record.name
    ]
    resample = {
        "mri": t.Spacingd(KEYS, (1.6, 1.6, -1), mode=MODES),
        "echo": t.Resized(KEYS, (128, 128), mode=MODES),
        "volumes": t.Spacingd(KEYS, 1.5, mode=MODES),
        "published": t.Resized(KEYS, (256, 256, -1), mode=("trilinear", "nearest")),
    }[recipe]
    load = [
        t.LoadImaged(KEYS, ensure_channel_first=True),
        resample,
        t.ScaleIntensityRangePercentilesd("image", 0.5, 99.5, 0, 1),
        t.EnsureTyped(KEYS, track_meta=False),
    ]
    files = [{"image": record.source, "label": record.label_path} for record in records]
    volumes = CacheDataset(files, t.Compose(load), num_workers=torch.get_num_threads(), progress=False)
    if recipe == "volumes":
        return list(volumes)
    stacks = ([volume[key].reshape(*volume[key].shape[:3], -1).unbind(3) for key in KEYS] for volume in volumes)
    return [dict(zip(KEYS, pair, strict=True)) for stack in stacks for pair in zip(*stack, strict=True)]


def build_augmentation(recipe: str) -> t.Compose:
    """Return the per-sample MONAI transforms of `recipe`."""
    if recipe == "published":
        return t.Compose([t.RandRotated(KEYS, 0.35, mode=MODES, prob=0.5), t.RandFlipd(KEYS, 0.5)])
    crop_size, angle, zoom = (96, 3.14, 0.3) if recipe == "mri" else (128, 0.25, 0.15)
    crop = [t.SpatialPadd(KEYS, 144), t.RandCropByPosNegLabeld(KEYS, "label", (144, 144), 4, 1), t.RandFlipd(KEYS, 0.5)]
    warp = t.Rand2DElasticd(KEYS, 24, (0, 1), (crop_size, crop_size), 1, (angle,), scale_range=(zoom, zoom), mode=MODES)
    if recipe == "volumes":
        crop = [t.SpatialPadd(KEYS, 72), t.RandSpatialCropd(KEYS, 72), t.RandFlipd(KEYS, 0.5, 0)]
        warp = t.Rand3DElasticd(KEYS, (5, 7), (0, 150), 48, 1, (0.26,) * 3, scale_range=(0.3,) * 3, mode=MODES)
    return t.Compose(
        [
            *([] if recipe == "echo" else crop),
            warp,
            t.RandAdjustContrastd("image", 1, (0.6, 1.6)),
            t.RandBiasFieldd("image", prob=1),
            t.RandScaleIntensityd("image", 0.4, 1),
            t.RandShiftIntensityd("image", 0.08, prob=1),
            t.RandGaussianSmoothd("image", prob=1),
            t.RandGaussianNoised("image", 1, std=0.06),
        ]
    )


def build_network(recipe: str) -> torch.nn.Module:
    """Return the untrained network of `recipe`."""
    if recipe == "published":
        return BasicUNet(2, 1, 4, (16, 32, 64, 128, 256, 16), norm="batch")
    root = BUNDLES / _BUNDLE_NAMES[recipe]
    workflow = create_workflow(config_file=str(root / "configs/train.json"), bundle_root=str(root))
    return workflow.parser.get_parsed_content("network_def")


def measure_throughput(
    samples: list[dict[str, torch.Tensor]], recipe: str, step_count: int, worker_count: int
) -> float:
    """Train `recipe` on `samples` for `step_count` steps, and return the images per second."""
    network, device = build_network(recipe), torch.device("cpu")
    bfloat16 = recipe != "published" and has_bfloat16(device)
    teacher, batch_size = copy.deepcopy(network), {"published": 24, "volumes": 2}.get(recipe, 12)
    sampler = RandomSampler(samples, num_samples=batch_size * (step_count + 1))
    batches = iter(
        DataLoader(Dataset(samples, build_augmentation(recipe)), worker_count, batch_size=batch_size, sampler=sampler)
    )
    optimiser = torch.optim.AdamW(network.parameters())
    loss_function = DiceCELoss(False, to_onehot_y=True, softmax=True)
    next(batches)  # the workers' start is not counted
    start_time = time.perf_counter()
    for batch in islice(batches, step_count):
        with get_autocast_context(device, bfloat16):
            logits = network(batch["image"]).float()
        loss = loss_function(logits[:12], batch["label"][:12])
        if recipe == "published":
            with torch.no_grad():
                targets = teacher(batch["image"][12:]).softmax(dim=1)
            loss = loss + (logits[12:].softmax(dim=1) - targets).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return batch_size * step_count / (time.perf_counter() - start_time)


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # the default method cannot pass thousands of tensors to a worker
    recipe, data, steps, workers = sys.argv[1:]
    started = time.perf_counter()
    samples = load_samples(Path(data), recipe)
    print(time.perf_counter() - started, int(steps) and measure_throughput(samples, recipe, int(steps), int(workers)))
