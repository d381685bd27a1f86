"""Train the network that classifies an echo's view and whether it is mirrored, and score it.

    python -m scripts.train_views DATA --steps 6000
    python -m scripts.train_views DATA --test

DATA holds camus/ and acdc/. Without --steps, the shipped network is only scored. CAMUS has no parasternal,
subcostal or Doppler images, so the views that are not apical are synthetic.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sshnn_components import phantoms, schedules
from sshnn_components.anatomy import Anatomy
from sshnn_components.datasets import TrainingDataset
from sshnn_components.devices import tune_cpu
from sshnn_components.networks.view_classifier import ViewClassifier
from sshnn_components.protocols.echo import views
from sshnn_components.training import build_muon_with_adamw
from sshnn_components.transforms import Grid, RandomIntensity, RandomWarp
from sshnn_components.transforms.augment import sample_sector_masks

CPU, IMAGE_SIZE = torch.device("cpu"), 64
ANATOMY = Anatomy.from_setting({"a": 1, "b": 2, "c": 3})
WARP = RandomWarp(degrees=20, zoom=0.22, stretch=0.15, shift=0.08, elastic=0.8)
INTENSITY = RandomIntensity(gamma=1.0, gain=0.3, bias=0.3, offset=0.02, blur=0.5, noise=0.03, sector=0.4, marks=0.2)


def downsample_images(images: Tensor) -> Tensor:
    """Resize (N, 1, H, W) `images` to `IMAGE_SIZE` squared."""
    return F.interpolate(images.float(), (IMAGE_SIZE, IMAGE_SIZE), mode="bilinear", antialias=True)


def load_echo_frames(camus: TrainingDataset, split: str, view: str) -> Tensor:
    """Return the (N, 1, H, W) ED and ES frames of `view` for the patients of `split` in `camus`."""
    patients = set(camus.split.patients[split])
    scans = [p for p in camus.prepared if p.record.patient in patients and p.record.view == view and p.record.phase]
    return torch.tensor(np.stack([prepared.volumes[0].images for prepared in scans]))


def load_short_axis_slices(acdc: TrainingDataset, split: str) -> Tensor:
    """Return (N, 1, IMAGE_SIZE, IMAGE_SIZE) crops of 130 mm from the slices of `split` that have an LV."""
    patients, crops = set(acdc.split.patients[split]), []
    for volume in (p.volumes[0] for p in acdc.prepared if p.record.patient in patients and p.record.label_path):
        _, row, column = map(round, volume.centre)
        images = F.pad(torch.tensor(volume.images[(volume.labels == 3).any(axis=(1, 2))]), (40, 40, 40, 40))
        crops.append(downsample_images(images[:, None, row : row + 80, column : column + 80]))
    return torch.cat(crops)


def sample_images(images: Tensor, count: int) -> Tensor:
    """Sample `count` of `images`, with replacement."""
    return images[torch.randint(len(images), (count,))]


def apply_sector_masks(images: Tensor) -> Tensor:
    """Set the pixels of (N, 1, H, W) `images` outside a random sector to 0."""
    return images.masked_fill(sample_sector_masks(len(images), IMAGE_SIZE, CPU)[:, None], 0)


def synthesize_other_views(apical: Tensor, slices: Tensor, count: int) -> dict[str, Tensor]:
    """Return `count` images of each type that is not an apical view."""
    mri = sample_images(slices, count).rot90(int(torch.randint(4, ())), (2, 3))
    speckle = (1 + 0.25 * torch.randn_like(mri)).clamp_min(0)
    dark_blood = torch.where(torch.rand(count, 1, 1, 1) < 0.6, (0.8 - mri).clamp_min(0) ** 1.5, mri) * speckle
    rotated = downsample_images(sample_images(apical, count)[..., 10:58, 8:56].rot90(1, (2, 3)))
    rows, beats = (
        torch.linspace(-1, 1, IMAGE_SIZE).view(-1, 1),
        torch.linspace(0, 6, IMAGE_SIZE) * (1 + torch.rand(count, 1, 1, 1)),
    )
    envelope = (beats + 6 * torch.rand(count, 1, 1, 1)).mul(2).sin() ** 3 * 0.6
    trace = ((rows - 0.3) * (rows - 0.3 - envelope) < 0.002) * speckle * 0.6
    trace[..., : IMAGE_SIZE // 3, IMAGE_SIZE // 3 : 2 * (IMAGE_SIZE // 3)] = F.interpolate(
        sample_images(apical, count), IMAGE_SIZE // 3
    )
    return {
        "a short-axis MRI slice in a sector": apply_sector_masks(dark_blood),
        "an apical view laid on its side": apply_sector_masks(rotated),
        "two sectors side by side": downsample_images(
            torch.cat([sample_images(apical, count), sample_images(apical, count)], dim=3)
        ),
        "a spectral trace": trace,
    }


def render_phantom_views(chambers: int) -> Tensor:
    """Return (60, 1, H, W) phantoms with `chambers` chambers, so that the demo's are classified as apical."""
    images = np.stack(
        [phantoms.create_echo_phantom(seed, chambers=chambers)(seed % 3 / 2)[0].T for seed in range(5000, 5060)]
    )
    return downsample_images(torch.tensor(images / np.percentile(images, 99.5))[:, None])


def train_classifier(camus: TrainingDataset, acdc: TrainingDataset, step_count: int) -> None:
    """Train for `step_count` steps, and overwrite the shipped weights."""
    four_chamber, two_chamber = (downsample_images(load_echo_frames(camus, "train", view)) for view in ("4CH", "2CH"))
    apical = torch.cat([four_chamber, two_chamber])
    slices = load_short_axis_slices(acdc, "train")
    phantom_images = [render_phantom_views(n) for n in (4, 2)]
    network = ViewClassifier().to(memory_format=torch.channels_last)
    optimisers = build_muon_with_adamw(network.parameters(), weight_decay=0.1)
    rates = [(group, group["lr"]) for optimiser in optimisers for group in optimiser.param_groups]
    targets = torch.arange(3).repeat_interleave(torch.tensor([16, 16, 9]))
    for step in range(step_count):
        synthetic = list(synthesize_other_views(apical, slices, 3).values())
        others = [synthetic[0], synthetic[1], synthetic[2][:1], synthetic[3][:1], sample_images(slices, 1)]
        images = torch.cat(
            [
                sample_images(four_chamber, 15),
                sample_images(phantom_images[0], 1),
                sample_images(two_chamber, 15),
                sample_images(phantom_images[1], 1),
                *others,
            ]
        )
        images = INTENSITY(
            WARP.apply_grid(images, WARP.sample_grid(len(images), IMAGE_SIZE, IMAGE_SIZE, CPU))
        ).clamp_min(0)
        mirrored = torch.rand(len(images)) < 0.5
        logits = network(images.where(~mirrored.view(-1, 1, 1, 1), images.flip(3)))
        mirror_loss = F.binary_cross_entropy_with_logits(logits[targets < 2, -1], mirrored[targets < 2].float())
        (F.cross_entropy(logits[:, :-1], targets, label_smoothing=0.05) + mirror_loss).backward()
        for group, rate in rates:
            group["lr"] = rate * schedules.compute_trapezoid(step / step_count)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    torch.save({name: value.contiguous() for name, value in network.state_dict().items()}, views.WEIGHTS_PATH)


def score_classifier(camus: TrainingDataset, acdc: TrainingDataset, split: str) -> None:
    """Print the shipped classifier's accuracy on `split`, and on synthetic views that are not apical."""
    frames_by_view = {view: load_echo_frames(camus, split, view) for view in ("4CH", "2CH")}
    for title, flips in (("plain", ()), ("mirrored", (2,))):
        predictions = [
            (views.classify_view(image.flip(flips)), view)
            for view, images in frames_by_view.items()
            for image in images
        ]
        correct_count = sum(predicted == view for predicted, view in predictions)
        rejected_count = sum(predicted is None for predicted, _ in predictions)
        print(f"{split}, {title}: {correct_count} of {len(predictions)} are correct, {rejected_count} rejected")
    mirror_predictions = [views.is_mirrored(image) for images in frames_by_view.values() for image in images]
    print(f"{split}: {sum(mirror_predictions)} of {len(mirror_predictions)} are wrongly classified as mirrored")
    torch.manual_seed(0)
    for title, images in synthesize_other_views(
        downsample_images(torch.cat([*frames_by_view.values()])), load_short_axis_slices(acdc, split), 200
    ).items():
        print(f"{split}, {title}: {sum(views.classify_view(image) is None for image in images)} of 200 are rejected")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, help="train for this many, and replace the shipped network")
    parser.add_argument("--test", action="store_true", help="score test patients, and not validation ones")
    options = parser.parse_args()
    tune_cpu()
    torch.manual_seed(0)
    camus = TrainingDataset(options.data / "camus", ANATOMY, Grid("echo"))
    acdc = TrainingDataset(options.data / "acdc", ANATOMY, Grid("short_axis", spacing=1.6))
    if options.steps:
        train_classifier(camus, acdc, options.steps)
    score_classifier(camus, acdc, "test" if options.test else "validation")
