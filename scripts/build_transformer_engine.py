"""Adds Transformer Engine to the environment that runs this, with no CUDA toolkit.

Its extension for PyTorch comes as source, and is all host code. As one file with no optimisation
it compiles in two minutes, which suits the virtual GPU and no real one.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch
from torch.utils import cpp_extension

VERSION = "2.11.0"  # The newest that megatron-core 0.16.1 accepts.
# Headers, and an nvcc that its set-up only asks for a version.
TOOL_WHEELS = ("nvidia-cuda-crt==13.0.88", "nvidia-cuda-cccl==13.0.85", "nvidia-cuda-nvcc==13.0.88")
TIMEOUT_S = 3000


def run(*command: str | Path, **settings: str) -> None:
    subprocess.run(
        command, env=os.environ | settings, stdout=sys.stderr, check=True, timeout=TIMEOUT_S
    )


def pip(action: str, *words: str | Path, **settings: str) -> None:
    run(sys.executable, "-m", "pip", action, "--quiet", "--no-deps", *words, **settings)


def main(scratch: Path) -> None:
    packages = Path(sysconfig.get_path("purelib"))
    torch_folder = Path(torch.__file__).parent
    nvidia = torch_folder.with_name("nvidia")
    if not (packages / "nvidia").exists():  # It looks only here, and PyTorch may be borrowed.
        (packages / "nvidia").symlink_to(nvidia)

    pip("install", f"transformer-engine=={VERSION}", f"transformer-engine-cu13=={VERSION}")
    pip("install", "--target", scratch, *TOOL_WHEELS)
    wanted = f"transformer-engine-torch=={VERSION}"
    pip(
        "download",
        "--no-build-isolation",
        "--dest",
        scratch,
        wanted,
        CUDA_HOME=str(scratch / "nvidia" / "cu13"),
    )
    shutil.unpack_archive(next(scratch.glob("*.tar.gz")), scratch)
    source = scratch / f"transformer_engine_torch-{VERSION}"

    files = sorted(source.glob("csrc/**/*.cpp"))
    (scratch / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in files))
    common = source / "common_headers"
    includes = [source / "csrc", common, common / "common", common / "common" / "include"]
    includes += [*nvidia.glob("*/include"), *scratch.glob("nvidia/cu13/include")]
    includes += [*scratch.glob("nvidia/cu13/include/cccl"), *cpp_extension.include_paths()]
    run(
        *("c++", "-std=c++20", "-O0", "-DNDEBUG", "-w", "-shared", "-fPIC", "-fvisibility=hidden"),
        *("-DTORCH_EXTENSION_NAME=transformer_engine_torch", scratch / "all.cpp"),
        *(f"-I{path}" for path in [*includes, sysconfig.get_path("include")]),
        *(f"-L{torch_folder / 'lib'}", "-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python"),
        *("-o", packages / "transformer_engine" / "wheel_lib" / "transformer_engine_torch.so"),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
