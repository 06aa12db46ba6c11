"""How a power limit lowers the clock.

A GPU draws a fixed part, and a part that grows with how busy its SMs are and steeply with their
clock, since the voltage must rise with it. The three constants are assumptions.
"""

from gpupath.cluster.gpus import Gpu

FIXED_SHARE = 0.2  # Of the board's rated power: leakage, memory and links.
CLOCK_EXPONENT = 2.4  # Frequency times voltage squared.
LOWEST_VOLTAGE_CLOCK = 0.6  # Below it the voltage falls no further: power follows the clock.


def headroom(gpu: Gpu) -> float:
    """The power that the limit leaves to the SMs, as a share of what the rated power leaves."""
    if not 0 < gpu.power_limit_w < gpu.power_w:
        return 1.0
    # A driver refuses a limit that the fixed part alone would use up.
    return max(gpu.power_limit_w / gpu.power_w - FIXED_SHARE, 0.05) / (1 - FIXED_SHARE)


def clock_at(draw: float) -> float:
    """The share of its full clock that a kernel keeps, if it wants `draw` times the power left."""
    if draw <= 1:
        return 1.0
    knee = draw_at(LOWEST_VOLTAGE_CLOCK)
    if draw > knee:
        return LOWEST_VOLTAGE_CLOCK * knee / draw
    return float(draw ** (-1 / CLOCK_EXPONENT))


def draw_at(clock: float) -> float:
    """The draw that holds a kernel to `clock`, for clocks at which the voltage still falls."""
    return float(clock**-CLOCK_EXPONENT)
