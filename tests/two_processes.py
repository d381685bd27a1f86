"""The script that each rank runs in test_devices.py.

It trains and saves its final state to `<rank>.pt`, and then scores into `scores/` and segments into `masks/`.
"""

import sys
from pathlib import Path

import torch
from ignite.engine import Events

from sshnn_components import distributed
from sshnn_components.engines import Checkpointer
from sshnn_components.losses import ClassConfidence
from tests.commands import run_bundle
from tests.trainers import build_trainer

acdc, camus, mri_run, output_directory = map(Path, sys.argv[1:])
results = {}
for bundle, dataset_directory in (("acdc_ssl", acdc), ("camus_search", camus)):
    trainer, images = build_trainer(bundle, dataset_directory, max_minutes=0.02, device="cpu"), []
    trainer.method.student.register_forward_pre_hook(lambda _, inputs, images=images: images.append(inputs[0]))
    trainer.fit()
    results[bundle] = {"state": trainer.method.state_dict(), "images": images[0], "steps": trainer.counters.steps}

uninterrupted, resumed = (
    build_trainer("acdc_ssl", acdc, max_steps=8, device="cpu", **{"survey::rounds": 2}) for _ in range(2)
)
# One directory per rank, as on nodes without a shared file system.
checkpointer = Checkpointer(output_directory / str(distributed.get_rank()), interval_seconds=0)
if distributed.is_rank_zero():
    uninterrupted.add_event_handler(Events.ITERATION_COMPLETED(once=3), checkpointer)
uninterrupted.fit()
checkpointer.resume(resumed)
results["resumed_at"] = resumed.counters.steps
resumed.fit()
results |= {"uninterrupted": uninterrupted.method.state_dict(), "resumed": resumed.method.state_dict()}

torch.manual_seed(distributed.get_rank())
logits, labels = torch.randn(2, 4, 8, 8), torch.randint(3 + distributed.get_rank(), (2, 8, 8))  # rank 0 lacks class 3
confidence = ClassConfidence(4)
confidence.update(logits, labels)
torch.save(
    results | {"logits": logits, "labels": labels, "confidence": confidence.running},
    output_directory / f"{distributed.get_rank()}.pt",
)


run_bundle(mri_run, "evaluate", dataset_dir=acdc, output_dir=output_directory / "scores", device="cpu")
run_bundle(mri_run, "inference", dataset_dir=acdc, output_dir=output_directory / "masks", device="cpu")
