"""Runs the scenes that the arguments name, and prints the chain of each as the interpreter itself sees it."""
# ruff: noqa: S102

import _thread
import gc
import os
import sys
import time

SECONDS = int(os.environ["PACE_MS"]) / 3000
BLOCK = bytes(4 << 20)
clock = time.thread_time


def chain_of(frame):
    """As it will be on the frame's next line."""
    step, chain = 1, []
    while frame:
        code = frame.f_code
        chain.append(f"{getattr(code, 'co_qualname', code.co_name)} {code.co_filename}:{frame.f_lineno + step}")
        frame, step = frame.f_back, 0
    return ";".join(reversed(chain))


def note():
    """The line after the caller's is about to run for a while. Returns until when."""
    os.write(1, f"chain {chain_of(sys._getframe(1))}\n".encode())
    return clock() + SECONDS


# fmt: off
def spin(n=0):
    end = note()
    while (n := n + 1) % 4096 or clock() < end: pass


def without_the_gil():
    end = note()
    while clock() < end: zlib.crc32(BLOCK)


def read_zeros(zeros):
    end = note()
    while clock() < end: os.readv(zeros, [bytearray(1 << 20)] * 8)
# fmt: on


class Größe:
    def __init__(self, is_hot):
        if is_hot:
            数()


def 数():
    spin()


def calls():
    # Often enough for the interpreter to specialise the call.
    for turn in range(40):
        Größe(turn == 39)


def callback():
    sorted([0], key=lambda _: spin())


def generators():
    def inner():
        yield
        yield spin()

    def outer():
        yield from inner()

    list(outer())


def coroutines():
    async def inner():
        await asyncio.sleep(0)
        spin()

    async def outer():
        await inner()

    LOOP.run_until_complete(outer())


def long_function():
    far()  # noqa: F821


def threads():
    def run(work, done):
        work()
        done.release()

    locks = {work: _thread.allocate_lock() for work in (spin, without_the_gil)}
    for work, done in locks.items():
        done.acquire()
        _thread.start_new_thread(run, (work, done))
    for done in locks.values():
        done.acquire()


def waits():
    """One wait ends while it is watched, and the other does not."""

    def sleep(seconds):
        note()
        time.sleep(seconds)

    _thread.start_new_thread(sleep, (600,))
    sleep(0.2)


def fork():
    done, tell = os.pipe()
    if os.fork() == 0:
        time.sleep(0.1)
        spin()
        os.write(tell, b"!")
        os.read(0, 1)
        os._exit(0)
    os.read(done, 1)


def second_copy():
    """Another interpreter's library is loaded, and never run."""
    ctypes.CDLL("libpython3.11.so.1.0")
    spin()


def without_tables():
    """Calls back through x86_64 code that has no unwind tables and no frame pointer."""
    code = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    # push rbp; xor ebp, ebp; call rdi; pop rbp; ret
    code.write(bytes.fromhex("55 31ed ffd7 5d c3"))
    plain = ctypes.CFUNCTYPE(None)
    ctypes.CFUNCTYPE(None, plain)(ctypes.addressof(ctypes.c_char.from_buffer(code)))(plain(spin))


def enter(*path):
    """Spins in the last of these subinterpreters, by way of the others."""
    file = "<script>" if sys.version_info >= (3, 14) else "<string>"
    code, chain = f"spin({SECONDS})", [f"<module> {file}:1", f"spin {file}:4"]
    for which in reversed(path[1:]):
        code = f"interpreters.run_string({int(which)}, {code!r})"
        chain.insert(0, chain[0])
    os.write(1, f"chain {';'.join([chain_of(sys._getframe()), *chain])}\n".encode())
    interpreters.run_string(path[0], code)


def subinterpreter():
    enter(OLDER)


def nested_subinterpreters():
    enter(OLDER, NEWER)
    enter(NEWER, OLDER)


def borrowed_subinterpreter():
    """Another thread runs it, while the one that made it is busy too."""

    def run():
        enter(OLDER)
        done.release()

    done = _thread.allocate_lock()
    done.acquire()
    _thread.start_new_thread(run, ())
    without_the_gil()
    done.acquire()


def move_code():
    """Puts an anonymous copy in the place of the interpreter's code, as is done for huge pages."""
    with open("/proc/self/maps") as maps:
        start, end = (int(edge, 16) for edge in next(line for line in maps if " r-xp " in line).split()[0].split("-"))
    copy = mmap.mmap(-1, end - start, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    copy.write(ctypes.string_at(start, end - start))
    remap = ctypes.CFUNCTYPE(*[ctypes.c_size_t] * 6)(("mremap", ctypes.CDLL(None)))
    may_move_and_fixed = 3
    source = ctypes.addressof(ctypes.c_char.from_buffer(copy))
    assert remap(source, len(copy), len(copy), may_move_and_fixed, start) == start
    return copy


def moved():
    spin()


def extension():
    relay.call(lambda: read_zeros(os.open("/dev/zero", os.O_RDONLY)))


def recursion(depth=800):
    return recursion(depth - 1) if depth else spin()


def runaway():
    recursion(3000)


def churn():
    """Functions of two names take turns at the same addresses. Only `run_even` ever calls `even`."""

    def run_even(function):
        function(clock() + SECONDS / 20)

    def run_odds(function):
        function(clock() + SECONDS / 20)

    places = {"even": set(), "odds": set()}
    gc.freeze()
    for turn in range(60):
        # In no fixed rhythm, with which the allocator might keep step.
        name, run = [("even", run_even), ("odds", run_odds)][bin(turn).count("1") % 2]
        names = {"clock": clock}
        exec(f"def {name}(end):\n while clock() < end: pass", names)
        places[name].add(id(names[name].__code__))
        run(names[name])
        names.clear()
        gc.collect()
    assert places["even"] & places["odds"], "no address was reused"


def crowd():
    """More functions than the profiler remembers at once."""
    for turn in range(12):
        names = {"clock": clock}
        links = "".join(f"def f{n}(end): f{n + 1}(end)\n" for n in range(600))
        exec(compile(links + "def f600(end):\n while clock() < end: pass", f"<{turn:1000}>", "exec"), names)
        names["f0"](clock() + SECONDS / 4)


sys.setrecursionlimit(5000)
# Its table of lines is large, and has long steps in both directions.
FAR = "def far(n=0):\n" + " n = -n\n" * 900 + " (spin(" + "\n" * 700 + "n))"
exec(compile(FAR, "<far>", "exec"))
if "coroutines" in sys.argv:
    import asyncio

    LOOP = asyncio.new_event_loop()
if {"second_copy", "without_tables", "moved"} & {*sys.argv}:
    import ctypes
    import mmap
if "moved" in sys.argv:
    COPY = move_code()
if {"threads", "borrowed_subinterpreter"} & {*sys.argv}:
    import zlib
if "subinterpreter" in sys.argv:
    MODULE = "_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"
    SETUP = f"""import time, {MODULE} as interpreters
def spin(seconds, n=0):
    end = time.thread_time() + seconds
    while (n := n + 1) % 4096 or time.thread_time() < end: pass"""
    interpreters = __import__(MODULE)
    OLDER, NEWER = interpreters.create(), interpreters.create()
    interpreters.run_string(OLDER, SETUP)
    interpreters.run_string(NEWER, SETUP)
if "extension" in sys.argv:
    import relay
is_gated = "PACE_GATED" in os.environ
if is_gated:
    os.write(1, b"ready\n")
    os.read(0, 1)
for scene in sys.argv[1:]:
    globals()[scene]()
if is_gated:
    os.write(1, b"done\n")
    os.read(0, 1)
os._exit(0)
