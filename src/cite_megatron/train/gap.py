"""How far a path's gradients lie from those of plain torch."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Gap:
    """Both figures are relative to the length of the reference."""

    error: float  # the length of the difference
    length: float  # along the reference; rounding leaves this near 1, and a wrong scale does not


def products(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """What `gap_of` needs. Those of a vector's parts add up to those of the whole."""
    terms = (actual - expected).square_().sum(), (actual * expected).sum(), expected.square().sum()
    return torch.stack(terms).double()


def gap_of(summed_products: torch.Tensor) -> Gap:
    difference, along, reference = summed_products
    return Gap((difference / reference).sqrt().item(), (along / reference).item())


def loss_error(actual: float, expected: float) -> float:
    """Relative, except for a loss of under one nat, which is too small to divide by."""
    return abs(actual - expected) / max(expected, 1)
