"""The `gpupath` backend of torch.distributed. The names in `__all__` are public."""

from gpupath.comm.backend import register, status
from gpupath.comm.standing import Status

__all__ = ["Status", "register", "status"]

register()
