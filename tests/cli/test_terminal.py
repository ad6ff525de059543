import os
import pty
import re
import subprocess
import sys
import time
from contextlib import suppress

import puppet
import pytest

DESK = ("--plugin", "desk.py")


def on_terminal(salvor, *arguments):
    salvor.env["TERM"] = "xterm"
    screen, device = pty.openpty()
    process = salvor.launch(*arguments, stdout=device, stderr=device)
    os.close(device)
    shown = b""
    with open(screen, "rb", buffering=0) as file, suppress(OSError):  # Linux's way to end it.
        while piece := file.read(65536):
            shown += piece
    assert process.wait() == 0, shown
    return shown.decode()


def plain(text):
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def test_a_model_s_text_is_live_and_harmless(salvor):
    shown = plain(on_terminal(salvor, "run", "--agent", "chat", "--input", '"Hi"', *DESK))
    assert shown.index("\nHeard 1. \\u001b[2J\r\n") < shown.index("ModelCallCompleted")
    assert "\x1b" not in shown


@pytest.mark.parametrize("concurrency", [1, 8])
def test_a_long_map_is_a_bar_in_place_of_its_lines(salvor, concurrency):
    body = {"kind": "node", "value": "one"}
    nodes = [
        {
            "kind": "map",
            "payload": {"id": "all", "over": "$", "concurrency": concurrency, "body": body},
        },
        {"kind": "tool", "payload": {"id": "one", "tool": "double"}},
    ]
    salvor.write("map.json", {"schema_version": 1, "nodes": nodes, "edges": []})
    shown = on_terminal(salvor, "graph", "run", "map.json", "--input", list(range(50)), *DESK)
    assert "50/50" in shown and "RunCompleted" in shown and "ToolCall" not in shown


def test_a_flow_s_map_has_a_bar_too_and_quiet_has_none(salvor):
    start = ("run", "--flow", "doubled", "--input", 50, *DESK)
    assert "50/50" in on_terminal(salvor, *start)
    assert on_terminal(salvor, *start, "--quiet").splitlines()[1:] == ["2450"]


def test_list_is_in_colour_unless_that_is_turned_off(salvor, ticket):
    coloured = on_terminal(salvor, "list")
    salvor.env["NO_COLOR"] = "1"
    assert plain(coloured) == on_terminal(salvor, "list") != coloured


def test_following_shows_the_text_of_a_run_that_another_process_drives(salvor):
    salvor.env["TERM"] = "xterm"
    command = [sys.executable, puppet.__file__, salvor.folder / "salvor.db"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as driver:
        print("Half \x1b[2J", file=driver.stdin, flush=True)
        while not list(salvor.folder.glob("salvor.db-text/*")):
            assert driver.poll() is None
            time.sleep(0.01)
        screen, device = pty.openpty()
        follower = salvor.launch("history", "r", "--follow", stderr=device)
        os.close(device)
        with open(screen, "rb", buffering=0) as file:
            shown = b""
            while b"Half \\u001b[2J" not in shown:
                shown += file.read(65536)
            driver.stdin.close()
            events, _ = follower.communicate()
    assert [line.split()[0] for line in events.splitlines()] == ["0", "1", "2", "3", "4"]
