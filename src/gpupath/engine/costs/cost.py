"""What one operator costs, and how far to trust the figure."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

Category = Literal[
    "gemm",
    "attention",
    "convolution",
    "normalisation",
    "elementwise",
    "reduction",
    "indexing",
    "optimizer",
    "copy",
    "other",
]


class Basis(StrEnum):
    """What a price rests on, from the firmest to the weakest."""

    MEASURED = "measured"  # A curve fitted to measurements of this kind of GPU.
    MODELLED = "modelled"  # Well understood physics, such as a kernel bound by memory.
    WEAK = "weak"  # A borrowed curve, a GPU known from its data sheet alone, or a rough rule.
    UNPRICED = "unpriced"  # No rule knows the operator: charged its launches and its tensors.


@dataclass(frozen=True)
class Cost:
    seconds: float  # All its launches, alone on the GPU, with the gaps between them.
    flops: float  # As MFU counts them: GEMM, convolution and attention only.
    category: Category
    basis: Basis
    occupancy: float  # The share of the GPU that it fills.

    def stretch(self, free_sm_share: float) -> float:
        """How much longer it runs while a collective holds the other SMs."""
        return max(1.0, self.occupancy / free_sm_share) if self.flops else 1.0
