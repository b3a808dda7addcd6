"""`count_stacks.py (module | frames | script) FILE` adds up equal stacks in perf.data, and prints how many samples it saw."""

import subprocess
import sys
from collections import Counter
from collections.abc import Iterator

import stackslice


def from_module(path: str) -> Iterator[tuple[str, ...]]:
    for event in stackslice.open(path, symbols="names").events():
        if event.type == "sample":
            yield event.stack.functions


def from_frames(path: str) -> Iterator[tuple[str, ...]]:
    for event in stackslice.open(path, symbols="names").events():
        if event.type == "sample":
            yield tuple([frame.function for frame in event.stack])


def from_script(path: str) -> Iterator[tuple[str, ...]]:
    command = ["perf", "script", "-i", path, "-F", "tid,time,ip,sym", "--no-inline"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
        functions: list[str] = []
        for line in script.stdout or ():
            if line[0] == "\t":
                functions.append(line[18:-1])
            elif line == "\n":
                yield tuple(functions)
                functions = []


if __name__ == "__main__":
    reader = {"module": from_module, "frames": from_frames, "script": from_script}[sys.argv[1]]
    print(Counter(reader(sys.argv[2])).total())
