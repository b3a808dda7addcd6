"""Processes and addresses."""

import dataclasses
import json

import pytest

import stackslice


def test_the_processes_are_those_that_inspect_lists(capture, command):
    recording = stackslice.open(capture)
    processes = [dataclasses.asdict(process) for process in recording.processes()]
    for process in processes:
        process["start"] -= recording.start_time
        process["end"] -= recording.start_time
    assert processes == json.loads(command("inspect", "processes", capture, "--json").stdout)
    assert [process["exit_code"] for process in processes] == [7, 0]


def test_every_frame_has_the_address_of_its_own_process_and_moment(capture):
    recording = stackslice.open(capture)
    samples = [event for event in recording.events() if event.type == "sample"]
    burning = {
        (event.pid, event.stack): event for event in samples if event.stack and event.stack[0].function == "burn"
    }
    # Before and after its exec, the child has the same program in two places.
    assert len({event.stack[0].address - event.stack[0].offset for event in burning.values()}) == 2
    for event in burning.values():
        assert event.stack[0].address == event.sample_ip
        for frame in event.stack:
            assert frame in recording.resolve(event.pid, frame.address, event.time)


def test_an_address_is_resolved_as_inspect_resolves_it(capture, command):
    recording = stackslice.open(capture)
    samples = [event for event in recording.events() if event.type == "sample" and event.stack]
    event = next(event for event in samples if event.stack[0].function == "in_library")
    [frame] = recording.resolve(event.pid, event.sample_ip, event.time)
    arguments = [capture, hex(event.sample_ip), "--pid", event.pid, "--json"]
    [row] = json.loads(command("inspect", "address", *arguments).stdout)
    assert (frame.function, frame.file, frame.line) == ("in_library", row["source"], row["line"])
    assert (frame.module, hex(frame.offset)) == (row["file"], row["offset"])
    assert recording.resolve(event.pid, event.sample_ip, recording.start_time) == []
    with pytest.raises(ValueError, match="has no process 1;"):
        recording.resolve(1, event.sample_ip)
