"""`/live` on a server that does not drive the run, and going on after a lost connection."""

import json
from contextlib import contextmanager

import pytest
from puppet import Puppet


class Client:
    """Keeps the text of each reply, and the id of the last frame, as a browser would."""

    def __init__(self, site):
        self.site, self.replies, self.events, self.last_id, self.last = site, {}, [], None, None

    @contextmanager
    def connected(self, **query):
        headers = {"Last-Event-ID": self.last_id} if self.last_id else {}
        with self.site.http.stream("GET", "/v1/runs/r/live", params=query, headers=headers) as r:
            self.lines = r.iter_lines()
            yield

    def read_until(self, *texts):
        """With no texts, to the end."""
        fields = {}
        for line in self.lines:
            if line:
                fields.update([line.split(": ", 1)])
                continue
            name, data = fields.get("event"), json.loads(fields["data"])
            self.last_id, fields = fields.get("id", self.last_id), {}
            assert name != "restart"
            if name == "text":
                assert data["offset"] == len(self.replies.setdefault(data["seq"], ""))
                self.replies[data["seq"]] += data["text"]
                self.last = data
            elif name is None:
                self.events.append(data["seq"])
            if texts and sorted(self.replies.values()) == list(texts):
                return


@pytest.fixture
def stage(open_site):
    """A client of one server, a function that starts `r` in another, and one for cues."""
    driver, puppet = open_site(), Puppet()
    driver.runtime.catalog.client = puppet

    def start(program, input):
        driver.start(getattr(puppet, program), input, run_id="r", detach=True)
        driver.http.get("/v1/runs/r")  # The first request starts its worker.

    def cue(verb, *arguments):
        driver.loop.call_soon_threadsafe(getattr(puppet, verb), *arguments)

    return Client(open_site(work=0)), start, cue


def test_last_event_id_resumes_every_lane_exactly(stage):
    client, start, cue = stage
    start("chorus", ["a", "b"])
    with client.connected(until_ended=True):
        cue("say", "a1", "a")
        cue("say", "b1", "b")
        client.read_until("a1", "b1")
    cue("end", "a12", "a")
    cue("say", "2", "b")
    with client.connected(until_ended=True):
        client.read_until("a12", "b12")
    cue("end", "b123", "b")
    run = client.site.rest("r")
    with client.connected():
        client.read_until()
    assert sorted(client.replies.values()) == ["a12", "b123"]
    assert client.events == list(range(run.event_count))


def test_the_query_resumes_after_a_delta(stage):
    client, start, cue = stage
    start("agent", "hi")
    with client.connected(until_ended=True):
        cue("say", "one ")
        client.read_until("one ")
    cue("end", "one two")
    client.site.rest("r")
    client.last_id = None
    with client.connected(from_seq=client.last["seq"], offset=4):
        client.read_until()
    assert (client.last["text"], client.last["agent"]) == ("two", "desk")
    assert client.site.http.get("/v1/runs/r/live?offset=-1").status_code == 400
    assert "not a model call" in client.site.http.get("/v1/runs/r/live?offset=1").text
