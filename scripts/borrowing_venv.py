"""Usage: borrowing_venv.py FOLDER [PIP ARGUMENT]...

Makes an environment that borrows this Python's packages, and so its 5 GB of PyTorch, and installs
more in it.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

TIMEOUT_S = 1800


def main() -> None:
    folder, *arguments = sys.argv[1:]
    venv.create(folder, with_pip=True, symlinks=True)
    [packages] = Path(folder).glob("lib/*/site-packages")
    borrowed = [path for path in sys.path if Path(path).name == "site-packages"]
    (packages / "borrowed.pth").write_text(os.linesep.join(borrowed))
    install = [Path(folder, "bin", "python"), "-m", "pip", "install", "--quiet", *arguments]
    subprocess.run(install, stdout=sys.stderr, check=True, timeout=TIMEOUT_S)


if __name__ == "__main__":
    main()
