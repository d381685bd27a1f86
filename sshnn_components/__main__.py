"""Commands for bundles and output directories. `python -m monai.bundle` runs the bundles themselves."""

import argparse
import logging
import sys
from pathlib import Path

from sshnn_components.bundle.configs import upgrade_bundle
from sshnn_components.bundle.installation import copy_bundles
from sshnn_components.bundle.packing import pack_bundle
from sshnn_components.console import configure_logging
from sshnn_components.errors import InputError
from sshnn_components.workflows.segmentation import remove_from_output

logger = logging.getLogger("sshnn_components")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the commands."""
    parser = argparse.ArgumentParser("python -m sshnn_components", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    review_parser = commands.add_parser("review", help="segment, review, correct and fine-tune in the browser")
    review_parser.add_argument("scans", type=Path, metavar="SCANS", help="as dataset_dir. It is only read")
    review_parser.add_argument("masks", type=Path, metavar="MASKS", help="an output directory, new or existing")
    review_parser.add_argument(
        "--bundle", help="such as acdc_ssl, or a run's directory. Default: the last one in MASKS"
    )
    review_parser.add_argument("--port", type=int, help="default: the last one for MASKS, or a free one")
    review_parser.add_argument("--no-browser", action="store_true", help="only print the URL")
    review_parser.add_argument("--max_steps", type=int, help="the length of a fine-tuning. Default: the bundle's")
    bundles_parser = commands.add_parser("bundles", help="copy the four bundles into a directory")
    bundles_parser.add_argument("directory", type=Path, nargs="?", default=Path("bundles"), help="default: bundles")
    pack_parser = commands.add_parser("pack", help="make an archive of a bundle that has weights, such as a run")
    pack_parser.add_argument("bundle", type=Path)
    pack_parser.add_argument("--output_dir", type=Path, default=Path("dist"), help="default: dist")
    pack_parser.add_argument("--name", help="default: the name of the bundle's directory")
    upgrade_parser = commands.add_parser("upgrade", help="rewrite an earlier release's run for MONAI's export tools")
    upgrade_parser.add_argument("bundle", type=Path)
    remove_parser = commands.add_parser(
        "remove", help="remove cases, with their masks and rows, from an output directory"
    )
    remove_parser.add_argument("output_dir", type=Path)
    remove_parser.add_argument("cases", nargs="+", metavar="case", help="as in the `case` column of measurements.csv")
    return parser


def main() -> None:
    options = build_parser().parse_args()
    configure_logging()
    try:
        if options.command == "review":
            from sshnn_components.review.server import serve_review  # the other commands need no web framework

            settings = {} if options.max_steps is None else {"max_steps": options.max_steps}
            serve_review(options.scans, options.masks, options.bundle, options.port, not options.no_browser, settings)
        elif options.command == "bundles":
            copy_bundles(options.directory)
            logger.info("The four bundles are in %s.", options.directory)
        elif options.command == "pack":
            logger.info("The archive is %s.", pack_bundle(options.bundle, options.output_dir, options.name))
        elif options.command == "upgrade":
            logger.info("Rewrote %d files of %s.", len(upgrade_bundle(options.bundle)), options.bundle)
        else:
            remove_from_output(options.output_dir, options.cases)
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
