"""What the wheel installs besides the module, and the examples in its manual."""

import re
import shutil
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import stackslice


@pytest.fixture(scope="module")
def examples(checkout):
    return re.findall(
        r"^```python\n(.*?)^```", (checkout / "docs/reference/python.md").read_text(), re.DOTALL | re.MULTILINE
    )


def test_the_installed_module_is_tested_and_has_the_commands_version(command, checkout):
    assert Path(stackslice.__file__).parent != checkout / "python/stackslice"
    assert command("--version").stdout == f"stackslice {stackslice.__version__}\n"
    assert metadata.version("stackslice") == stackslice.__version__
    assert "Tag: cp39-abi3-" in metadata.distribution("stackslice").read_text("WHEEL")


def test_ctrl_c_ends_the_commands_recording_with_a_profile(root, executable, busy):
    arguments = [executable, "-v", "--pid", str(busy), "-F", "999", "--format", "table", "-o", "-"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert any("sampling started" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        table, errors = process.communicate()
    assert (process.returncode, "self%" in table, "Traceback" in errors) == (0, True, False)


@pytest.mark.parametrize("environment", [{}, {"LC_CTYPE": "C"}, {"LC_CTYPE": "C.UTF-8"}])
def test_a_launched_command_gets_the_users_locale_and_not_pythons(root, executable, environment, tmp_path):
    arguments = [executable, "--", "/usr/bin/env"]
    printed = subprocess.check_output(arguments, cwd=tmp_path, env=environment, text=True)
    assert printed.splitlines() == [f"{name}={value}" for name, value in environment.items()]


def test_the_stubs_match_the_module(tmp_path):
    subprocess.run([sys.executable, "-m", "mypy.stubtest", "stackslice"], cwd=tmp_path, check=True)


def test_the_manuals_examples_pass_the_type_checker(examples, tmp_path):
    for number, example in enumerate(examples):
        (tmp_path / f"example{number}.py").write_text(example)
    options = ["--strict", "--disable-error-code=import-untyped", "--disallow-any-unimported"]
    subprocess.run([sys.executable, "-m", "mypy", *options, "."], cwd=tmp_path, check=True)


def test_the_manuals_examples_run(examples, capture, programs, tmp_path):
    shutil.copy(capture, tmp_path / "app.slices")
    shutil.copy(programs / "chain", tmp_path / "app")
    expected = ["burn", "exec app", "libz", "in_library", "in_library"]
    assert len(examples) == len(expected)
    for example, text in zip(examples, expected):
        run = [sys.executable, "-c", example]
        assert text in subprocess.check_output(run, cwd=tmp_path, env={"PACE_MS": "200"}, text=True)
