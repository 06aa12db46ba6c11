"""Run by `share doctor` under the library: has some GPU memory moved out and in, and checks it.
It prints what stood in the way, or nothing."""

import ctypes
import os
import time
from collections.abc import Callable
from pathlib import Path

from gpupath.errors import InputError
from gpupath.share import client
from gpupath.share.messages import Adjust
from gpupath.share.status import App
from gpupath.units import MIB

SIZE_BYTES = 2 * MIB
_TIMEOUT_S = 30


def _await_own(folder: Path, what: str, holds: Callable[[App], bool]) -> None:
    deadline = time.monotonic() + _TIMEOUT_S
    while not any(os.getpid() in app.cuda_pids and holds(app) for app in client.look(folder).apps):
        if time.monotonic() > deadline:
            raise InputError(f"waited {_TIMEOUT_S} s for {what}")
        time.sleep(0.02)


def probe(folder: Path) -> None:
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            error = ctypes.c_char_p(b"an error")
            driver.cuGetErrorName(status, ctypes.byref(error))
            raise InputError(f"{name} gives {(error.value or b'').decode()}")

    if not hasattr(ctypes.CDLL(None), "cuMemAlloc_v2"):
        raise InputError("the library was not loaded")
    context, address, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(SIZE_BYTES)
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(address), size)
    written, found = os.urandom(SIZE_BYTES), ctypes.create_string_buffer(SIZE_BYTES)
    call("cuMemcpyHtoD_v2", address, written, size)
    _await_own(folder, "the daemon to see the memory", lambda app: app.gpu_bytes > 0)
    client.adjust(folder, Adjust(os.getpid(), is_paused=True))
    _await_own(folder, "the memory to leave the GPU", lambda app: app.gpu_bytes == 0)
    client.adjust(folder, Adjust(os.getpid(), is_paused=False))
    call("cuMemcpyDtoH_v2", found, address, size)
    if found.raw != written:
        raise InputError("the memory came back changed")


if __name__ == "__main__":
    try:
        probe(Path(os.environ["GPUPATH_SHARE_FOLDER"]))
    except (InputError, OSError) as error:
        print(error)
