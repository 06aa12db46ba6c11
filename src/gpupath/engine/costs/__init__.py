"""The time that a GPU takes over each operator. docs/kernel-costs.md describes the model."""

from gpupath.engine.costs.cost import Basis, Category, Cost
from gpupath.engine.costs.governor import Governor
from gpupath.engine.costs.pricing import KernelCosts

__all__ = ["Basis", "Category", "Cost", "Governor", "KernelCosts"]
