"""A baseline: the 3D pipeline that a MONAI user would write, trained for some CPU minutes on one fold of HVSMR.

    python -m scripts.baselines.monai_volumes HVSMR FOLD CPU_MINUTES

It has MONAI's residual U-Net, patches and per-sample transforms, and a sliding window. It prints its steps, and its
mean Dice on the fold's test cases on their own grids, as `evaluate.json` would score them.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
from monai import transforms as t
from monai.data import CacheDataset, DataLoader
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from torch.nn import functional as F

from sshnn_components.datasets.splits import split_data_set
from sshnn_components.metrics.overlap import compute_mean_dice

KEYS, MODES, PATCH, CLASSES = ("image", "label"), ("bilinear", "nearest"), (64, 64, 64), 9
LOAD = [t.LoadImaged(KEYS, ensure_channel_first=True), t.Orientationd(KEYS, "RAS")]
SCALE = t.ScaleIntensityRangePercentilesd("image", 0.5, 99.5, 0, 1)
AUGMENT = [
    t.SpatialPadd(KEYS, PATCH),
    t.EnsureTyped(KEYS, track_meta=False),
    t.RandSpatialCropd(KEYS, PATCH),
    t.RandAffined(
        KEYS, PATCH, 0.8, (0.26,) * 3, scale_range=(0.2,) * 3, mode=MODES, padding_mode="zeros", cache_grid=True
    ),
    t.RandAdjustContrastd("image", 0.5, (0.7, 1.5)),
    t.RandScaleIntensityd("image", 0.2, 0.5),
    t.RandGaussianNoised("image", 0.3, std=0.04),
]


def train_network(files: list[dict[str, Path]], cpu_seconds: float) -> tuple[torch.nn.Module, int]:
    """Train on the image and label `files` for `cpu_seconds`. Return the network and its step count."""
    pipeline = t.Compose([*LOAD, t.Spacingd(KEYS, 1.5, mode=MODES), SCALE, *AUGMENT]).set_random_state(0)
    loader = DataLoader(CacheDataset(files, pipeline, progress=False), batch_size=2, shuffle=True)
    network = UNet(3, 1, CLASSES, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, norm="batch")
    optimiser = torch.optim.AdamW(network.parameters())
    loss_function = DiceCELoss(False, to_onehot_y=True, softmax=True)
    start_time, step_count = time.process_time(), 0
    while True:
        for batch in loader:
            if (progress := (time.process_time() - start_time) / cpu_seconds) >= 1:
                return network.eval(), step_count
            optimiser.param_groups[0]["lr"] = 0.005 * (1 - progress) ** 0.9
            optimiser.zero_grad()
            loss_function(network(batch["image"]), batch["label"]).backward()
            optimiser.step()
            step_count += 1


@torch.no_grad()
def score_case(network: torch.nn.Module, files: dict[str, Path]) -> float | None:
    """Return the mean Dice of `network` on the image and label `files`, on the label's grid."""
    case = t.Compose([*LOAD, t.Spacingd("image", 1.5), SCALE])(files)
    logits = sliding_window_inference(case["image"][None], PATCH, 2, network, 0.5, "gaussian")
    classes = F.interpolate(logits.softmax(dim=1), case["label"].shape[1:], mode="trilinear")[0].argmax(dim=0)
    return compute_mean_dice(classes.numpy(), case["label"][0].numpy(), CLASSES)


if __name__ == "__main__":
    torch.manual_seed(0)
    catalogue, split = split_data_set(Path(sys.argv[1]), fold=int(sys.argv[2]))
    parts = {
        name: [{"image": s.source, "label": s.label_path} for s in catalogue.scans if s.patient in patients]
        for name, patients in split.patients.items()
    }
    network, steps = train_network(parts["train"], 60 * float(sys.argv[3]))
    print(steps, np.mean([score_case(network, files) for files in parts["test"]]))
