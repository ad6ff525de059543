import json
import signal
import subprocess
import sys

import httpx
import pytest

from salvor_core import SalvorError
from salvor_core.specs import ModelError
from salvor_plugins.mock_model import load_script, serve
from salvor_plugins.providers import client_for


def response(text, *blocks):
    return {
        "id": "msg_1",
        "model": "m",
        "role": "assistant",
        "content": [*blocks, {"type": "text", "text": text}],
        "stop_reason": "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": 3,
            "output_tokens": 4,
            "cache_creation_input_tokens": None,
            "cache_read_input_tokens": 5,
        },
    }


def request(count=1, **fields):
    messages = [{"role": "user", "content": "Grüße"}] * count
    return {"model": "m", "max_tokens": 9, "messages": messages, **fields}


def post(url, body):
    reply = httpx.post(f"{url}/v1/messages", json=body, timeout=None, trust_env=False)
    said = reply.json()
    return (
        said["content"][-1]["text"]
        if reply.is_success
        else (reply.status_code, said["error"]["type"])
    )


@pytest.fixture
def saved(tmp_path):
    def save(document):
        path = tmp_path / "script.json"
        path.write_text(json.dumps(document, indent=1), encoding="utf-8-sig", newline="\r\n")
        return path

    return save


async def test_a_streamed_answer_is_the_scripted_one(saved):
    scripted = response(
        "A long answer, é🙂\u2028 " * 5,
        {"type": "thinking", "thinking": "", "signature": "sig"},
        {"type": "hologram", "n": 10**30},
        {"type": "tool_use", "id": "t", "name": "f", "input": {"text": "x" * 99}},
    )
    text = []
    with serve(load_script(saved([scripted]))) as url:
        client = client_for("m", base_url=url)
        assert await client.complete(request(), text.append) == scripted
        with pytest.raises(ModelError, match="no turn for a request of 3 messages") as raised:
            await client.complete(request(3), text.append)
        await client.close()
    assert "".join(text) == scripted["content"][-1]["text"]
    assert not raised.value.retryable


def test_a_fixture_answers_with_the_first_turn_of_the_right_count(saved):
    turns = [{"messages": n, "response": response(t)} for n, t in [(3, "a"), (3, "b"), (2, "c")]]
    with serve(load_script(saved({"_comment": "x", "turns": turns}))) as url:
        assert [post(url, request(n)) for n in (3, 2, 1)] == ["a", "c", (500, "fixture_script")]


def test_exactly_one_conversation_must_match(saved):
    script = {
        "turns": [response("first"), response("second")],
        "writer": {"turns": [response("written")]},
        "ignored": {"when": '"tag":"é"', "turns": [response("found")]},
    }
    blocks = [{"type": "text", "text": "You are the"}, {"type": "text", "text": "writer"}]
    with serve(load_script(saved(script))) as url:
        assert post(url, request(3, system="take turns")) == "second"
        assert post(url, request(system=blocks)) == "written"
        assert post(url, request(tag="é")) == "found"
        assert post(url, request(2, system="writer")) == (500, "demo_script")
        assert post(url, request(system="ignored")) == (500, "demo_script_no_conversation")
        assert post(url, request(system="writer", tag="é"))[1].endswith("ambiguous_conversation")
        assert post(url, {"messages": 3}) == post(url, [1]) == (400, "invalid_request_error")
        assert post(f"{url}/other", request()) == (404, "not_found_error")


@pytest.mark.parametrize(
    ("document", "complaint"),
    [
        ([], r"\$ must be a list with at least one turn"),
        ({}, r"\$ must be a list of responses"),
        (["text"], r"\$\[0\] must be an object"),
        ([{"content": "text"}], "list of blocks"),
        ({"turns": []}, "at least one turn"),
        ({"a": {"turns": [{}], "if": "x"}}, "unknown key `if`"),
        ({"a": {"turns": [{}], "when": ""}}, r"\$.a.when"),
        ({"turns": [{"messages": 1, "response": {}}]}, r"turns\[0\].response needs `id`"),
        ({"turns": [{"messages": "1", "response": response("")}]}, "whole number"),
        ({"turns": [{"messages": 1, "response": response("")}], "x": 1}, "unknown key `x`"),
    ],
)
def test_a_bad_script_fails_at_load_and_says_where(saved, document, complaint):
    with pytest.raises(SalvorError, match=rf"script\.json: .*{complaint}"):
        load_script(saved(document))


def test_a_missing_script_or_a_busy_port_gets_a_clear_error(saved, tmp_path):
    with pytest.raises(SalvorError, match="cannot read"):
        load_script(tmp_path / "absent.json")
    script = load_script(saved([response("a")]))
    with serve(script) as url, pytest.raises(SalvorError, match="cannot listen on port"):
        serve(script, port=httpx.URL(url).port).__enter__()


def test_the_command_announces_itself_and_each_request_before_the_delay(saved):
    command = [sys.executable, "-c", "from salvor_core.cli import main; main()", "mock-model"]
    command += ["--script", saved([response("a")]), "--port", "0", "--delay-ms", "600000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            first = process.stdout.readline()
            assert "listening" in first
            for number in (1, 2):
                with pytest.raises(httpx.ReadTimeout):
                    httpx.post(
                        f"{first.split()[-1]}/v1/messages",
                        json=request(),
                        timeout=httpx.Timeout(None, read=0.05),
                        trust_env=False,
                    )
                assert process.stdout.readline() == f"request #{number}\n"
        finally:
            process.send_signal(signal.SIGTERM)
