"""Pure functions of `progress`, the fraction of a run's budget that has been used, from 0 to 1."""

import math


def compute_linear_ramp(progress: float, start: float = 1.0, end: float = 1.0) -> float:
    """Interpolate from `start` to `end` at `progress`. This is the class-aware paper's ζ, and by default 1."""
    return start + (end - start) * progress


def compute_gaussian_ramp(progress: float, start: float = 0.0, end: float = 1.0, peak: float = 1.0) -> float:
    """Return Mean Teacher's λ1 = peak·exp(−5(1−t)²). t rises from 0 to 1 as `progress` goes from `start` to `end`."""
    t = min(max((progress - start) / (end - start), 0.0), 1.0)
    return peak * math.exp(-5 * (1 - t) ** 2)


def compute_trapezoid(progress: float, warmup: float = 0.02, decay: float = 0.7) -> float:
    """Return the learning rate factor at `progress`: it rises in the first `warmup` and falls in the last `decay`."""
    return max(0.0, min(1.0, 0.05 + progress / warmup, (1 - progress) / decay))


def scale_momentum(momentum: float, reference_steps: int, step: int, progress: float) -> float:
    """Return the EMA decay whose window is the same fraction of this run as `momentum`'s is of `reference_steps`.

    The run's length is taken to be `step / progress`, which also works when the budget is in minutes.
    """
    return momentum ** (reference_steps * progress / step) if step else 0.0
