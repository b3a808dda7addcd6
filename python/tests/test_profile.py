"""Profiles: their tables, their columns and their files."""

import gzip
import json
import os
import shutil
from xml.etree import ElementTree

import pandas
import polars
import pytest

import stackslice


@pytest.fixture(scope="module")
def profile(fixture_capture):
    return stackslice.open(fixture_capture).profile()


def test_top_has_each_functions_own_and_total_share(profile):
    assert (profile.samples, profile.lost) == (135, {})
    assert profile.units == {"samples": "count", "cpu": "nanoseconds"}
    assert profile.top(1, column="samples") == [stackslice.FunctionTotal("leaf", 105, 106)]
    assert stackslice.FunctionTotal("_start", 0, 135) in profile.top(None, column="samples")
    assert sum(row.own for row in profile.top(None)) == sum(profile.columns()["cpu"]) > 135


def test_pandas_and_polars_take_the_columns_as_they_are(profile):
    by_pandas, by_polars = pandas.DataFrame(profile.columns()), polars.DataFrame(profile.columns())
    assert by_pandas.groupby("function")["samples"].sum()["leaf"] == 105
    assert by_polars.filter(polars.col("stack").list.contains("child"))["samples"].sum() == 56
    assert set(by_polars["process"]) == {"fixture", "worker"}
    assert list(pandas.DataFrame(profile.top()).columns) == polars.DataFrame(profile.top()).columns


@pytest.mark.parametrize("name", ["x.pb.gz", "x.folded", "x.txt", "x.svg", "x.json.gz", "gmon.out"])
def test_a_saved_profile_is_what_report_writes(fixture_capture, profile, command, tmp_path, name):
    profile.save(tmp_path / name)
    command("report", fixture_capture, "-o", tmp_path / f"report-{name}")
    ours, theirs = (tmp_path / name).read_bytes(), (tmp_path / f"report-{name}").read_bytes()
    if name == "x.pb.gz":
        ours, theirs = (command("report", tmp_path / file).stdout for file in [name, f"report-{name}"])
    elif name == "x.json.gz":
        ours, theirs = (
            [it["samples"] for it in json.loads(gzip.decompress(data))["threads"]] for data in [ours, theirs]
        )
    assert ours == theirs and ours


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_a_saved_profile_is_as_private_as_its_recording(fixture_capture, tmp_path, mode):
    copy, saved = tmp_path / "x.slices", tmp_path / "x.svg"
    shutil.copyfile(fixture_capture, copy)
    copy.chmod(mode)
    umask = os.umask(0o022)
    try:
        stackslice.open(copy).profile().save(saved)
    finally:
        os.umask(umask)
    assert saved.stat().st_mode & 0o777 == mode


def test_a_format_and_a_column_can_be_named(profile, tmp_path):
    profile.save(tmp_path / "x.svg", "table", column="samples")
    assert (tmp_path / "x.svg").read_text().startswith("samples: 135")


def test_a_notebook_gets_a_flame_graph(profile):
    svg = ElementTree.fromstring(profile._repr_svg_())
    assert svg.tag.endswith("svg") and "middle" in "".join(svg.itertext())
