import signal

import pytest
from world import until

from salvor_core import Runtime
from salvor_plugins.mock_model import serve

REPORT = "{'billing': 20, 'delivery': 19, 'technical': 20}\nTicket 7 failed: "


@pytest.fixture
def asked():
    """The tickets that the provider has been sent."""
    return []


@pytest.fixture
def batch(python, stand_in, asked):
    class Counting(stand_in.TriageScript):
        def answer(self, request, body):
            asked.append(next(n for n in range(60) if b'"#%d:' % n in body))
            return super().answer(request, body)

    with serve(Counting(())) as url:
        env = {"REAL_MODEL": "1", "ANTHROPIC_BASE_URL": url}
        yield lambda *options: python("-m", "batch", "--tickets", 60, *options, env=env)


async def test_a_batch_killed_at_its_rate_limit_asks_about_no_ticket_twice(batch, asked, tmp_path):
    async with Runtime.open(tmp_path / "salvor.db") as runtime:

        async def has_reached_the_limit():
            return [run.usage["input_tokens"] for run in await runtime.list()] == [25 * 600]

        first = batch("--requests-per-minute", 25)
        await until(has_reached_the_limit)
    first.kill()
    assert (first.wait(), len(asked)) == (-signal.SIGKILL, 25)
    printed = batch().communicate()[0]
    assert printed.startswith(REPORT) and "refusal" in printed
    assert sorted(asked) == list(range(60))


async def test_a_batch_parks_under_its_cap_and_goes_on_when_given_more(batch, asked, tmp_path):
    parked = batch("--cap", 0.02)
    assert "budget_exceeded" in parked.communicate()[0] and parked.returncode == 1
    async with Runtime.open(tmp_path / "salvor.db") as runtime:
        run = await runtime.get("triage")
        assert 0.01 < run.cost_usd <= 0.02 and run.steps == len(asked) < 60
        await runtime.resume("triage", {"extend": {"cost_usd": 1}}, detach=True)
    assert batch().communicate()[0].startswith(REPORT)
    assert sorted(asked) == list(range(60))


def test_the_batch_runs_with_no_key(python):
    assert python("-m", "batch", "--tickets", 60).communicate()[0].startswith(REPORT)
