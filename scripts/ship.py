"""Put a run's weights into one of the repository's bundles. Then bring its model card, docs/README.md, up to date.

python -m scripts.ship runs/experiments/acdc_shipped_seed0 acdc_ssl
"""

import argparse
from dataclasses import replace
from pathlib import Path

from scripts.commands import BUNDLES
from sshnn_components.bundle.anonymisation import Anonymiser
from sshnn_components.bundle.configs import open_bundle, read_config
from sshnn_components.bundle.packing import collect_shareable_files
from sshnn_components.datasets.provenance import SPLIT, WITHHELD, Provenance
from sshnn_components.files import write_bytes, write_json


def build_public_provenance(run_directory: Path) -> Provenance:
    """Return the run's provenance without names, and with the digests of all its scans, which must be public."""
    provenance = Provenance.read_from_bundle(run_directory)
    shared = Anonymiser(provenance, read_config(run_directory, "train.json")["fold"]).anonymise_provenance()
    return replace(
        shared,
        scans=provenance.scans,
        trained_on=[name for name in shared.trained_on if name != WITHHELD],
        validated_on=[name for name in shared.validated_on if name != WITHHELD],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("bundle", choices=[path.name for path in BUNDLES.iterdir()])
    options = parser.parse_args()
    bundle = BUNDLES / options.bundle
    trained, shipped = (
        (config["grid"], config["network_def"], config.get_parsed_content("anatomy").structures)
        for config in map(open_bundle, (options.run, bundle))
    )
    if trained != shipped:
        parser.error(f"the run's grid, network_def or structures differ from those of {options.bundle}")
    for name, content in collect_shareable_files(options.run).items():
        if name.startswith("models/"):
            write_bytes(bundle / name, content)
    write_json(bundle / SPLIT, build_public_provenance(options.run).to_dict())
