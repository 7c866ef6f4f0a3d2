"""Solvers that follow a velocity from noise (sigma near 1) to data (sigma 0), with one call a step."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import Tensor

Velocity = Callable[[Tensor, float], Tensor]


def euler(velocity: Velocity, x: Tensor, sigmas: Sequence[float]) -> Tensor:
    for sigma, following in pairwise(sigmas):
        x = x + (following - sigma) * velocity(x, sigma)
    return x


def unipc(velocity: Velocity, x: Tensor, sigmas: Sequence[float]) -> Tensor:
    """Second-order UniPC (Zhao et al., 2023) on predictions of the data, in its "bh2" form."""
    if len(sigmas) < 2 or sigmas[0] >= 1 or sigmas[-1] != 0:
        raise ValueError("UniPC needs sigmas that start below 1 and end at 0")
    log_snr = [math.log((1 - sigma) / sigma) for sigma in sigmas[:-1]]

    def advance(j: int, start: Tensor, data: Tensor) -> Tensor:
        """Cross the interval from j to j + 1, exactly if the data is constant over it."""
        phi = math.expm1(log_snr[j] - log_snr[j + 1])
        return sigmas[j + 1] / sigmas[j] * start - (1 - sigmas[j + 1]) * phi * data

    def ratio(j: int) -> float:
        return (log_snr[j - 1] - log_snr[j]) / (log_snr[j + 1] - log_snr[j])

    data: list[Tensor] = []
    corrected = x
    for i, sigma in enumerate(sigmas[:-1]):
        data = [*data[-2:], x - sigma * velocity(x, sigma)]
        if i == len(sigmas) - 2:
            break
        if i == 1:
            corrected = advance(0, corrected, (data[0] + data[1]) / 2)
        elif i > 1:
            older, old, new = data
            h, rho = log_snr[i] - log_snr[i - 1], ratio(i - 1)
            phi = math.expm1(-h)
            first = -phi / h - 1
            second = 2 * (-first / h - 0.5)
            weight = (first - second) / phi / (1 - rho)
            correction = weight / rho * (older - old) + (first / phi - weight) * (new - old)
            corrected = advance(i - 1, corrected, old + correction)
        x = advance(i, corrected, data[-1] + (data[-2] - data[-1]) / (2 * ratio(i)) if i else data[-1])
    return data[-1]


SOLVERS = {"euler": euler, "unipc": unipc}
