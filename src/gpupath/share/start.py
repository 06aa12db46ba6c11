"""`python -m gpupath.share.start FOLDER SETTINGS` leaves a daemon behind, unless there is one.

Programs run this themselves when their daemon has died, so its arguments never change.
"""

import fcntl
import os
import signal
import sys
from pathlib import Path

LOG = "daemon.log"


def take_folder(folder: Path) -> bool:
    """False if it has a daemon. The lock lasts as long as this process, and keeps systemd from
    cleaning the folder as well."""
    try:
        fcntl.flock(os.open(folder, os.O_RDONLY | os.O_DIRECTORY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError):
        return False
    return True


def _detach(folder: Path) -> None:
    """From all that it has of the program that started it."""
    if os.fork():
        os._exit(0)
    os.setsid()
    os.chdir("/")
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    log = os.open(folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for source, target in ((log, 1), (log, 2), (os.open(os.devnull, os.O_RDONLY), 0)):
        os.dup2(source, target)


def main() -> None:
    folder = Path(sys.argv[1])
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    if not take_folder(folder):
        return
    _detach(folder)

    import msgspec

    from gpupath.share.daemon import Daemon
    from gpupath.share.settings import Settings

    Daemon(folder, msgspec.json.decode(sys.argv[2], type=Settings)).serve()


if __name__ == "__main__":
    main()
