"""A baseline: the script that a MONAI user would write around the model zoo's cardiac U-Net.

    python -m scripts.baselines.monai_inference SCANS MASKS

It segments every frame and saves the masks. A scan with a `_gt` file beside it is scored too. The weights are
untrained, which changes no time but that of the scores, so those are taken of the label against a shifted copy.
"""

import sys
from pathlib import Path

import nibabel as nib
import torch
from monai.inferers import SliceInferer
from monai.metrics import DiceMetric, HausdorffDistanceMetric, SurfaceDistanceMetric
from monai.networks import one_hot
from monai.networks.nets import UNet
from monai.transforms import LoadImage, ScaleIntensity


@torch.no_grad()
def main(input_directory: Path, output_directory: Path) -> None:
    network = UNet(2, 1, 4, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2).eval()
    inferer = SliceInferer(roi_size=(256, 256), sw_batch_size=4, spatial_dim=2)
    metrics = [DiceMetric(False), HausdorffDistanceMetric(percentile=95), SurfaceDistanceMetric(symmetric=True)]
    output_directory.mkdir(parents=True, exist_ok=True)
    for path in sorted(path for path in input_directory.rglob("*.nii.gz") if "_gt" not in path.name):
        image = LoadImage()(path)
        frames = image.as_tensor().reshape(*image.shape[:3], -1).unbind(dim=3)
        classes = [inferer(ScaleIntensity()(frame[None])[None], network).argmax(dim=1)[0].byte() for frame in frames]
        nib.save(
            nib.Nifti1Image(torch.stack(classes, dim=3).numpy(), image.affine.numpy()), output_directory / path.name
        )
        if (label := path.with_name(path.name.replace(".nii", "_gt.nii"))).exists():
            expected = one_hot(LoadImage()(label).as_tensor()[None, None], 4)
            print([metric(expected.roll(1, 2), expected).mean() for metric in metrics])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
