"""Works in greenlets that were started at several depths of the C stack. It is paced as by pace.h.

The argument is how many numbers each greenlet adds up between two switches.
"""

import os
import sys
import time

from greenlet import getcurrent, greenlet

MAIN = getcurrent()
NUMBERS = range(int(sys.argv[1]))


def work():
    while True:
        MAIN.switch()
        sum(number * number for number in NUMBERS)


def start(depth):
    """Each call through `map` takes more of the C stack."""
    if depth > 0:
        return next(map(start, [depth - 1]))
    worker = greenlet(work)
    worker.switch()
    return worker


def gate(line):
    print(line, flush=True)
    sys.stdin.read(1)


workers = [start(depth) for depth in range(4)]
gate("ready")
deadline = time.process_time() + int(os.environ["PACE_MS"]) / 1000
while time.process_time() < deadline:
    for each in workers:
        each.switch()
gate("done")
