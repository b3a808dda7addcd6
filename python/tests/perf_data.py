"""Writes perf.data in its pipe form, as perf_event_open(2) lays the records out."""

import struct

MMAP, LOST, COMM, EXIT, THROTTLE, UNTHROTTLE, FORK, READ, SAMPLE = range(1, 10)
SWITCH_CPU_WIDE, ATTR, FINISHED_ROUND = 15, 64, 68
USER = 2
ID, STREAM_ID, CPU = 77, 78, 3


def record(kind, body, misc=0):
    return struct.pack("<IHH", kind, misc, 8 + len(body)) + body


def header():
    # IP, TID, TIME, ADDR, CALLCHAIN, ID, CPU, PERIOD and STREAM_ID; and sample_id_all.
    attribute = struct.pack("<IIQQQQQ", 1, 64, 0, 1000, 0x3EF, 0, 1 << 18).ljust(64, b"\0")
    return b"PERFILE2" + struct.pack("<Q", 16) + record(ATTR, attribute + struct.pack("<Q", ID))


def other(kind, time, body, misc=0):
    return record(kind, body + struct.pack("<IIQQQQ", 10, 11, time, ID, STREAM_ID, CPU), misc)


def sample(time, chain, address=0):
    head = struct.pack("<QIIQQQQQQ", chain[0], 10, 11, time, address, ID, STREAM_ID, CPU, 1000)
    return record(SAMPLE, head + struct.pack(f"<Qq{len(chain)}Q", len(chain) + 1, -512, *chain), USER)


def write_samples(path, count):
    with open(path, "wb") as file:
        file.write(header())
        for start in range(0, count, 1000):
            # No two stacks are the same, and neither are their innermost frames.
            file.write(b"".join(sample(time + 1, [0x1000 + time, 0x500]) for time in range(start, start + 1000)))
            file.write(record(FINISHED_ROUND, b""))
    return path
