import asyncio
import importlib.util
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
import salvor
from fastapi import FastAPI

from salvor_core import Runtime
from salvor_plugins.server import create_app
from salvor_plugins.server.serving import listen, serve_until_cancelled

TOKEN = "t0ken-of-the-tests"

_spec = importlib.util.spec_from_file_location("shop", Path(__file__).with_name("shop.py"))
shop_module = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(shop_module)


class Site:
    """A real server on a thread of its own, with the published client and a plain one."""

    token, markup = TOKEN, shop_module.MARKUP

    def __init__(self, url, loop, runtime, shop):
        self.url, self.loop, self.runtime, self.shop = url, loop, runtime, shop
        self.client = salvor.Client(url, TOKEN, timeout=60)
        headers = {"Authorization": f"Bearer {TOKEN}"}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=60)

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(60)

    def start(self, program, input=None, **options):
        """A run that has gone as far as it can."""
        return self.call(self.runtime.start(program, input, **options))

    def refund(self, order="A1", **options):
        return self.start(self.shop.graph, {"order": order}, **options)

    def rest(self, run_id):
        return self.call(self.runtime.wait(run_id))

    def tasks(self):
        async def running():
            return asyncio.all_tasks() - {asyncio.current_task()}

        return self.call(running())

    def hold_calls(self):
        self.loop.call_soon_threadsafe(self.shop.open.clear)

    def release_calls(self):
        self.loop.call_soon_threadsafe(self.shop.open.set)


@contextmanager
def serving(store, *, prefix="", bare=False, auth=TOKEN, config=None, **options):
    shop, ready, state = shop_module.Shop(), threading.Event(), {}
    code = {} if bare else {"tools": shop.tools, "flows": shop.flows, "agents": [shop.agent]}
    code |= {"plugins": ["sqlite", "postgres"], "config": config}

    async def main(listener):
        try:
            async with Runtime.open(store, client=shop.model, shutdown_grace=0, **code) as runtime:
                app = create_app(runtime, auth=auth, **options)
                if prefix:
                    inner, app = app, FastAPI()
                    app.mount(prefix, inner)
                    app.state.control = inner.state.control
                state.update(runtime=runtime, task=asyncio.current_task())
                ready.set()
                await serve_until_cancelled(app, listener)
        finally:
            ready.set()

    with listen("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}{prefix}"
        thread = threading.Thread(target=asyncio.run, args=[main(listener)], daemon=True)
        thread.start()
        ready.wait()
        site = Site(url, state["task"].get_loop(), state["runtime"], shop)
        try:
            with site.client, site.http:
                yield site
        finally:
            site.loop.call_soon_threadsafe(state["task"].cancel)
            thread.join()


@pytest.fixture
def serve(request, tmp_path):
    """Each use serves the same store: the test's `store_url` or `postgres_url`, or else SQLite."""
    named = [name for name in ("store_url", "postgres_url") if name in request.fixturenames]
    store = request.getfixturevalue(named[0]) if named else tmp_path / "runs.db"
    return lambda **options: serving(store, **options)


@pytest.fixture
def open_site(serve):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(serve(**options))


@pytest.fixture
def site(open_site):
    return open_site()
