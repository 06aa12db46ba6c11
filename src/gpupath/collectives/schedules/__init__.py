"""Algorithms with their rank orders. Ranks here are places in the group, counted from 0."""

from gpupath.collectives.schedules.base import Action, Pattern, Phase, Schedule, Step, UniformPhase
from gpupath.collectives.schedules.direct import AllToAll, Sends, Splits
from gpupath.collectives.schedules.doubling import Doubling
from gpupath.collectives.schedules.experts import EXCHANGES, Experts, Routing
from gpupath.collectives.schedules.hierarchy import Place, nested_trees
from gpupath.collectives.schedules.in_order import InOrder
from gpupath.collectives.schedules.nvls import Nvls
from gpupath.collectives.schedules.pat import Pat
from gpupath.collectives.schedules.ring import Rings
from gpupath.collectives.schedules.tree import NO_PARENT, Trees, double_binary_tree

__all__ = [
    "EXCHANGES",
    "NO_PARENT",
    "Action",
    "AllToAll",
    "Doubling",
    "Experts",
    "InOrder",
    "Nvls",
    "Pat",
    "Pattern",
    "Phase",
    "Place",
    "Rings",
    "Routing",
    "Schedule",
    "Sends",
    "Splits",
    "Step",
    "Trees",
    "UniformPhase",
    "double_binary_tree",
    "nested_trees",
]
