"""The Mean Teacher method that both papers use: a student, and a teacher that is its exponential moving average."""

import copy
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn

from sshnn_components import schedules
from sshnn_components.losses.labels import marginalize_unannotated_logits
from sshnn_components.training.batches import Batch
from sshnn_components.training.cutmix import RandomCutMix

Schedule = Callable[[float], float]


class StudentTeacher(nn.Module):
    """Computes named losses from a labelled and an unlabelled batch.

    Args:
        network: the student. The teacher starts as its copy.
        supervised: a loss of (N, C, *spatial) logits and (N, 1, *spatial) classes, as MONAI's are.
        unsupervised: a loss of the student's logits and the teacher's probabilities. None is supervised-only.
            If it has `observe(logits, labels, step, progress)`, that is called with each labelled batch.
        supervised_weight, unsupervised_weight: functions of progress, the papers' ζ and λ1.
        unsupervised_start_progress: the progress at which unlabelled images are first used.
        full_weight_max_patients: with more labelled patients than this, the unsupervised loss's weight and its fraction
            of a batch fall in inverse proportion, since pseudo-labels then add less than the labels that they replace.
        on_labelled: apply the unsupervised loss to labelled images too, as SSHNN's Eq. 6 does.
        ema_decay: the teacher's, in a run of `reference_steps`. It is rescaled to the budget.
        frozen_statistics: keep the running statistics of the normalisation layers, which a few patients would bias.
    """

    def __init__(
        self,
        network: nn.Module,
        supervised: nn.Module,
        unsupervised: nn.Module | None = None,
        supervised_weight: Schedule = schedules.compute_linear_ramp,
        unsupervised_weight: Schedule = schedules.compute_linear_ramp,
        unsupervised_start_progress: float = 0.0,
        full_weight_max_patients: int | None = None,
        on_labelled: bool = False,
        ema_decay: float = 0.99,
        reference_steps: int = 8000,
        frozen_statistics: bool = False,
    ) -> None:
        super().__init__()
        self.student = network
        self.teacher = copy.deepcopy(network).requires_grad_(False).eval()
        self.supervised, self.unsupervised = supervised, unsupervised
        self.supervised_weight, self.unsupervised_weight = supervised_weight, unsupervised_weight
        self.unsupervised_start_progress, self.on_labelled = unsupervised_start_progress, on_labelled
        self.ema_decay, self.reference_steps = ema_decay, reference_steps
        self.full_weight_max_patients, self.unsupervised_scale = full_weight_max_patients, 1.0
        self.frozen_statistics = frozen_statistics

    def set_unsupervised_scale(self, labelled_patients: int) -> None:
        """Set the scale of the unsupervised loss and batch size for this number of `labelled_patients`."""
        self.unsupervised_scale = min(1.0, (self.full_weight_max_patients or labelled_patients) / labelled_patients)

    def uses_unlabelled(self, progress: float) -> bool:
        """Return whether unlabelled images are used at `progress`."""
        return self.unsupervised is not None and progress >= self.unsupervised_start_progress

    def forward(
        self, labelled: Batch, unlabelled: Batch | None, step: int, progress: float, inferer: Callable[..., Tensor]
    ) -> dict[str, Tensor]:
        """Return the scalars "loss" and "supervised", and "unsupervised" if that loss applies.

        Args:
            labelled: the labelled batch.
            unlabelled: the unlabelled or pseudo-labelled batch, if any.
            step: the number of completed steps.
            progress: the fraction of the budget that has been used.
            inferer: maps (N, channels, *spatial) images and a network to (N, C, *spatial) logits.
        """
        batches = [labelled] if unlabelled is None else [labelled, unlabelled]
        logits = inferer(torch.cat([batch.image for batch in batches]), self.student)
        logits = logits.split([len(batch.image) for batch in batches])
        assert labelled.label is not None
        marginalised = marginalize_unannotated_logits(
            logits[0], labelled.label, labelled.unannotated_classes, labelled.ignore_mask
        )
        losses = {"supervised": self.supervised(marginalised, labelled.label)}
        total = self.supervised_weight(progress) * losses["supervised"]

        if observe := getattr(self.unsupervised, "observe", None):
            observe(marginalised, labelled.label, step, progress)
        unsupervised_inputs = list(zip(logits, batches, strict=True))[0 if self.on_labelled else 1 :]
        if self.unsupervised is not None and self.uses_unlabelled(progress) and unsupervised_inputs:
            losses["unsupervised"] = sum(
                self.unsupervised(student_logits, self._compute_targets(batch, student_logits, inferer))
                for student_logits, batch in unsupervised_inputs
            )
            total = total + self.unsupervised_scale * self.unsupervised_weight(progress) * losses["unsupervised"]
        return {"loss": total, **losses}

    @torch.no_grad()
    def _compute_targets(self, batch: Batch, logits: Tensor, inferer: Callable[..., Tensor]) -> Tensor:
        """The teacher's (N, C, *spatial) probabilities: from the pseudo-labels of `batch`, or else its weak view.

        They are mixed as the student's images were.
        """
        if batch.pseudo_label_confidence is None or batch.label is None:
            targets = inferer(batch.weak_image, self.teacher).softmax(dim=1)
        else:
            class_count = logits.shape[1]
            certainty = batch.pseudo_label_confidence.clamp_min(1 / class_count + 1e-3)
            targets = ((1 - certainty) / (class_count - 1)).expand_as(logits).scatter(1, batch.label, certainty)
        return targets if batch.cutmix_mask is None else RandomCutMix.apply_mask(targets, batch.cutmix_mask)

    @torch.no_grad()
    def update_teacher(self, step: int, progress: float) -> None:
        """Apply θt ← a·θt + (1 − a)·θs to all parameters and norm statistics. `step` and `progress` determine a."""
        decay = schedules.scale_momentum(self.ema_decay, self.reference_steps, step, progress)
        decay = min(decay, step / (step + 4))  # a warm-up, so that the random initialisation decays quickly
        torch._foreach_lerp_(*self._ema_tensors, 1 - decay)

    @cached_property
    def _ema_tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        """The teacher's and the student's tensors. Cached, since the supernet has thousands of modules.

        The networks must therefore not change device after the first step.
        """
        teacher, student = ([*net.parameters(), *get_norm_statistics(net)] for net in (self.teacher, self.student))
        return teacher, student

    def train(self, mode: bool = True) -> "StudentTeacher":
        """Set the student's training `mode`. The teacher, and frozen normalisation layers, stay in evaluation mode."""
        super().train(mode)
        self.teacher.eval()
        for module in self.student.modules() if self.frozen_statistics else ():
            if getattr(module, "track_running_stats", False):
                module.eval()
        return self


def get_norm_statistics(network: nn.Module) -> list[Tensor]:
    """Return the running means and variances of `network`, without the batch counters."""
    return [buffer for buffer in network.buffers() if buffer.is_floating_point()]
