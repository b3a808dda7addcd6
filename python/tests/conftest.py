"""What the tests need of the machine, and the programs and recordings that they share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]


def lacks(what):
    (pytest.fail if os.environ.get("STACKSLICE_REQUIRE_ALL") == "1" else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def root():
    if os.geteuid() != 0:
        lacks("root")


@pytest.fixture(scope="session")
def checkout():
    return CHECKOUT


@pytest.fixture(scope="session")
def fixture_capture():
    return CHECKOUT / "tests/fixtures/v1-x86_64.slices"


@pytest.fixture(scope="session")
def recordings():
    if "STACKSLICE_RECORDINGS" not in os.environ:
        lacks("STACKSLICE_RECORDINGS")
    return Path(os.environ["STACKSLICE_RECORDINGS"])


@pytest.fixture(scope="session")
def executable():
    return Path(sys.executable).parent / "stackslice"


@pytest.fixture(scope="session")
def command(executable):
    """Runs the command that the wheel installed."""

    def run(*arguments, status=0):
        done = subprocess.run([executable, *map(str, arguments)], capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    folder, shared = tmp_path_factory.mktemp("programs"), CHECKOUT / "tests/programs"
    for name, arguments in {
        "chain": [shared / "chain.c"],
        "lifecycle": [Path(__file__).parent / "programs/lifecycle.c"],
        "plugin.so": [shared / "plugin.c", "-shared", "-fPIC", "-DLOW=in_library"],
    }.items():
        flags = ["-O2", "-g", "-fno-optimize-sibling-calls", f"-I{shared}"]
        subprocess.run(["gcc", *flags, *arguments, "-o", folder / name], check=True)
    return folder


@pytest.fixture(scope="session")
def lifecycle(programs):
    return ["env", "PACE_MS=60", str(programs / "lifecycle"), str(programs / "plugin.so")]


@pytest.fixture(scope="session")
def capture(root, command, lifecycle, programs):
    command("-F", 999, "-o", programs / "lifecycle.slices", "--", *lifecycle, status=7)
    return programs / "lifecycle.slices"


@pytest.fixture
def busy(programs):
    """The pid of a process that computes for a minute."""
    with subprocess.Popen([programs / "chain"], env={"PACE_MS": "60000"}) as process:
        yield process.pid
        process.kill()
