"""The Muon optimiser (Jordan et al., 2024): SGD with momentum and an orthogonalised update."""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor, nn

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_MAX_ADAMW_WIDTH = 16  # narrower layers, such as the first and the last, train better with AdamW


def orthogonalize_matrices(matrices: Tensor, iterations: int = 4) -> Tensor:
    """Return (B, rows, columns) `matrices` with singular values near 1, after `iterations` Newton–Schulz steps.

    Each step multiplies by a polynomial of the small Gram matrix. The polynomials are multiplied together first, so
    `matrices` is multiplied only once.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT, iterations).mT
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    gram, steps = matrices @ matrices.mT, list[Tensor]()
    for _ in range(iterations):
        if steps:
            gram = steps[-1] @ gram @ steps[-1]
        steps.append(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic))
        steps[-1].diagonal(dim1=1, dim2=2).add_(linear)
    return reduce(torch.bmm, reversed(steps)) @ matrices


class Muon(torch.optim.Optimizer):
    """Muon with Nesterov momentum. `torch.optim.Muon` rejects convolution weights, and needs bfloat16.

    Args:
        parameters: weights with two or more axes. Each is flattened to (out_channels, -1).
        lr: the learning rate.
        momentum: the decay of the gradients' moving average.
        weight_decay: the decoupled weight decay.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, momentum: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for shape, parameters in by_shape.items():
                gradients = torch.stack([parameter.grad.flatten(1) for parameter in parameters])
                velocity = self.state[parameters[0]].setdefault("velocity", torch.zeros_like(gradients))
                velocity.lerp_(gradients, 1 - group["momentum"])
                updates = orthogonalize_matrices(gradients.lerp_(velocity, group["momentum"]))
                torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_sub_(parameters, updates.reshape(-1, *shape).unbind(), alpha=group["lr"])


def build_muon_with_adamw(
    parameters: Iterable[nn.Parameter],
    lr: float = 0.015,
    adamw_lr: float = 0.004,
    momentum: float = 0.9,
    weight_decay: float = 0.05,
) -> list[torch.optim.Optimizer]:
    """Return an AdamW optimiser, and a Muon optimiser for any wide linear and convolution weights.

    Args:
        parameters: all parameters to optimise.
        lr: Muon's learning rate.
        adamw_lr: AdamW's learning rate.
        momentum: Muon's momentum.
        weight_decay: the decoupled weight decay of both.
    """
    muon_parameters: list[nn.Parameter] = []
    adamw_parameters: list[nn.Parameter] = []
    for parameter in parameters:
        is_wide = parameter.ndim in (2, 4, 5) and min(parameter.flatten(1).shape) > _MAX_ADAMW_WIDTH
        (muon_parameters if is_wide else adamw_parameters).append(parameter)
    adamw = torch.optim.AdamW(adamw_parameters, adamw_lr, weight_decay=weight_decay, fused=True)
    return [adamw, Muon(muon_parameters, lr, momentum, weight_decay)] if muon_parameters else [adamw]
