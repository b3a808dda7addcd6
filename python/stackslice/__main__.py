"""The `stackslice` command."""

import signal
import sys

from ._native import run_command_line


def main() -> int:
    # Python's handler only notes the signal, and a launched command would inherit the one that Python ignores.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    return run_command_line(["stackslice", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
