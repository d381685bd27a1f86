"""Every experiment, in groups that each answer one question."""

from scripts.experiments.plan import echo, mri, networks, whole_heart

GROUPS = mri.GROUPS | echo.GROUPS | networks.GROUPS | whole_heart.GROUPS
EXPERIMENTS = {name: experiment for group in GROUPS.values() for name, experiment in group.items()}
