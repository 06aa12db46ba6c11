"""Compiles the reduction for a GPU, with the NVRTC that PyTorch brings."""

import ctypes
import functools
from importlib import metadata
from pathlib import Path

import torch

from gpupath.errors import InputError


@functools.cache
def reduction_cubin(major: int, minor: int) -> bytes:
    source = metadata.distribution("gpupath").locate_file("gpupath/comm/source/reduce.h")
    # PyTorch has loaded it, or told the loader where it is.
    nvrtc = ctypes.CDLL(f"libnvrtc.so.{str(torch.version.cuda).partition('.')[0]}")
    program = ctypes.c_void_p()
    text = Path(str(source)).read_bytes()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, b"reduce.h", 0, None, None)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, content)
        return content.raw

    try:
        flags = b"--std=c++17", b"-default-device", f"-arch=sm_{major}{minor}".encode()
        options = (ctypes.c_char_p * len(flags))(*flags)
        if nvrtc.nvrtcCompileProgram(program, len(options), options):
            complaint = fetch("ProgramLog").decode(errors="replace").strip("\0\n")
            raise InputError(f"NVRTC cannot compile gpupath's reduction for this GPU: {complaint}")
        return fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
