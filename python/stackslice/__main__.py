"""The `stackslice` command."""

import contextlib
import os
import signal
import sys
from pathlib import Path

from ._native import run_command_line


def restore_locale() -> None:
    """Python replaces the C locale in its own environment, which a launched command would inherit."""
    with contextlib.suppress(OSError):
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
        started_with = dict(entry.partition(b"=")[::2] for entry in entries)
        os.environb.pop(b"LC_CTYPE", None)
        if b"LC_CTYPE" in started_with:
            os.environb[b"LC_CTYPE"] = started_with[b"LC_CTYPE"]


def main() -> int:
    # Python's handler only notes the signal, and a launched command would inherit the one that Python ignores.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    restore_locale()
    return run_command_line(["stackslice", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
