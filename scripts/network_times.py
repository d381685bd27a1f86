"""Print the parameter count and the CPU time of camus_retrain's networks, on one thread.

    python -m scripts.network_times [GENOTYPE ...]

It times the U-Net, and SSHNN with each genotype: by default, those of the shipped weights and of new runs. The networks
take turns, so that a change in the machine's load affects them equally.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from monai.bundle import ConfigParser

from scripts.commands import BUNDLES, get_config_paths
from sshnn_components import devices
from sshnn_components.networks.folding import optimize_for_inference
from sshnn_components.networks.layout import convert_to_channels_last

_BATCH_SIZE = 12
_REPEAT_COUNT = 9


def measure_milliseconds(function: Callable[[], object]) -> float:
    """Return the CPU time of `function`, per image of the batch."""
    start_time = time.process_time()
    function()
    return 1000 * (time.process_time() - start_time) / _BATCH_SIZE


class NetworkTimer:
    """Times the network and the optimiser of camus_retrain's train.json, with `overlays` and `settings`."""

    def __init__(self, *overlays: str, **settings: object) -> None:
        config = ConfigParser.load_config_files(get_config_paths("camus_retrain", *overlays))
        parser = ConfigParser(config | {"bundle_root": BUNDLES / "camus_retrain"} | settings)
        self.network = convert_to_channels_last(parser.get_parsed_content("network_def"))
        self.optimizers = parser.get_parsed_content("optimiser")(self.network.parameters())
        self.inference_network = optimize_for_inference(self.network)
        self.images = torch.rand(_BATCH_SIZE, 1, parser["grid::size"], parser["grid::size"])
        self.times: list[tuple[float, float]] = []

    def run_training_step(self) -> None:
        self.network(self.images).square().mean().backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def record_times(self) -> None:
        inference_time = measure_milliseconds(lambda: self.inference_network(self.images))
        self.times.append((measure_milliseconds(self.run_training_step), inference_time))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    defaults = [BUNDLES / f"camus_retrain/models/{stem}.json" for stem in ("genotype", "searched_genotype")]
    parser.add_argument("genotypes", nargs="*", type=Path, default=defaults, metavar="GENOTYPE")
    paths = parser.parse_args().genotypes
    torch.set_num_threads(1)
    devices.tune_cpu()
    timers = {"unet.json": NetworkTimer("unet")} | {str(path): NetworkTimer(genotype=path) for path in paths}
    for _ in range(_REPEAT_COUNT):
        for timer in timers.values():
            timer.record_times()
    print("| Network | Parameters | Training, ms per image | Inference, ms per image |\n| --- | --- | --- | --- |")
    for name, timer in timers.items():
        training_time, inference_time = map(statistics.median, zip(*timer.times, strict=True))
        parameter_count = sum(parameter.numel() for parameter in timer.network.parameters())
        print(f"| {name} | {parameter_count:,} | {training_time:.1f} | {inference_time:.1f} |")


if __name__ == "__main__":
    main()
