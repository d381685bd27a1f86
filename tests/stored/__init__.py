"""Runs as released versions stored them. release_0_2/ has those of 0.2.0, and the others are 0.1.0's.

Those in an unfinished/ directory were stopped after step 3 of `write_run_inputs`' command.
"""

from pathlib import Path

import nibabel as nib
import numpy as np

STORED = Path(__file__).parent
_SMALL = {
    "network_def::widths": [8, 24],
    "batches::labelled_batch_size": 2,
    "batches::unlabelled_batch_size": 2,
    "method::unsupervised_start_progress": 0,
}
#: For each bundle, the configs and the settings of its unfinished run.
UNFINISHED = {
    "acdc_ssl": (["train"], _SMALL | {"batches::crop": 32}),
    "mmwhs_ssl": (["train"], _SMALL | {"batches::crop": 32}),
    "camus_retrain": (["train", "unet"], _SMALL | {"grid::size": 32}),
}


def write_run_inputs(bundles, bundle, directory):
    """Write the data, as integers so that its digests are portable, and return the arguments of `monai.bundle.run`."""
    x, y, z = np.indices((40, 40, 1 if "camus" in bundle else 4))
    for index in range(3):
        labels = ((x - 18 - index) ** 2 + (y - 20) ** 2 < 90 - 10 * z).astype(np.int16)
        for subdirectory, array in [("images", 100 * labels + (7 * x + 3 * y) % 31 + 5), ("labels", labels)][
            : 1 + (index < 2)
        ]:
            (directory / "data" / subdirectory).mkdir(parents=True, exist_ok=True)
            nib.save(
                nib.Nifti1Image(array.astype(np.int16), np.diag([2, 2, 8, 1])),
                directory / f"data/{subdirectory}/{index}.nii",
            )
    names, settings = UNFINISHED[bundle]
    paths = {"dataset_dir": str(directory / "data"), "output_dir": str(directory / "run")}
    files = [str(bundles / bundle / f"configs/{name}.json") for name in names]
    return {"config_file": files, "max_steps": 6, "structures": {"LV": 1}, "device": "cpu", **paths, **settings}
