"""Keep a simulated run from changing anything real. See docs/isolation.md."""

from gpupath.sim.isolation.run import Allowances, Isolation

__all__ = ["Allowances", "Isolation"]
