import math
import os
from contextlib import AsyncExitStack

import pytest
from genai_prices.data_snapshot import set_custom_snapshot
from models.price_list import price_list
from models.standin import StandIn
from models.vendors import KEY, VENDORS

from salvor_core.values import to_json
from salvor_plugins.providers import client_for, pool
from salvor_plugins.providers.catalog import BUILT_IN

PREFIXES = ("ANTHROPIC_", "OPENAI_", "GEMINI_", "GOOGLE_", "OLLAMA_", "VLLM_", "LLAMA")
PREFIXES += tuple(name.upper() for name in BUILT_IN)


@pytest.fixture(autouse=True)
def no_real_credentials(monkeypatch):
    for name in list(os.environ):
        if name.startswith(PREFIXES):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def patient_connections(monkeypatch):
    """A stalled machine must not look like a server that cannot be reached."""
    monkeypatch.setattr(pool, "CONNECT_SECONDS", math.inf)


@pytest.fixture(autouse=True)
def prices():
    set_custom_snapshot(listed := price_list())
    yield listed
    set_custom_snapshot(None)


@pytest.fixture(params=VENDORS, ids=lambda vendor: vendor.__name__)
def vendor(request):
    return request.param


class Link:
    """A stand-in, and a client of it."""

    def __init__(self, server, model, client):
        self.server, self.model, self.client = server, model, client
        self.text = []

    async def ask(self, messages="Hi", **fields):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        request = to_json({"model": self.model, "max_tokens": 500, "messages": messages, **fields})
        before = to_json(request)
        response = await self.client.complete(request, self.text.append)
        assert request == before
        return to_json(response)  # As the log would hand it back.


@pytest.fixture
async def link():
    async with AsyncExitStack() as stack:

        def connect(vendor, model=None, **settings):
            server = stack.enter_context(StandIn(vendor))
            model = model or vendor.model
            client = client_for(model, base_url=server.url, **{"api_key": KEY} | settings)
            stack.push_async_callback(client.close)
            return Link(server, model, client)

        yield connect
