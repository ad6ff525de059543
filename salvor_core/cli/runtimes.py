"""Making and opening the `Runtime` that the global options describe."""

import inspect
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from typing import Any

from ..runtime import Catalog, Runtime, import_source
from ..runtime.runtime import DEFAULT_STORE
from ..specs import Agent, ConfigError
from ..values import SalvorError
from .options import Options
from .shell_hints import holds_secret


class NoStore(SalvorError):
    """The store has not been made, and this command does not make one."""

    code = "no_store"


@asynccontextmanager
async def open_runtime(
    options: Options, *, create: bool = False, agents: Iterable[str] = ()
) -> AsyncIterator[Runtime]:
    """Open the runtime, with the agent files in `agents` loaded.

    Raises `NoStore` if the store does not exist, unless `create` is set.
    """
    async with (
        load_runtime(options, agents=agents) as runtime,
        await opening(runtime, options, create),
    ):
        yield runtime


@asynccontextmanager
async def load_runtime(options: Options, *, agents: Iterable[str] = ()) -> AsyncIterator[Runtime]:
    """A runtime whose plugins have started. Its store is open only if the application opened it."""
    options.allow_local_imports()
    async with AsyncExitStack() as stack:
        if options.app is None:
            config = options.config()
            runtime = Runtime.open(options.store, config=config, extra_plugins=options.plugins)
        else:
            runtime = await _from_application(options.app, stack)
        await runtime.catalog.plugins.start(stack)
        for agent in agents:
            find_agent(runtime.catalog, agent)
        yield runtime


async def opening(
    runtime: Runtime, options: Options, create: bool
) -> AbstractAsyncContextManager[object]:
    """A context that opens a loaded runtime. It does nothing if the runtime is open already."""
    if runtime.is_open:
        return nullcontext()
    if not create and not await runtime.store.exists():
        if options.app is not None:
            raise NoStore(f"The store of {options.app} does not exist yet.")
        place = options.store or DEFAULT_STORE
        raise NoStore(
            f"There is no store at {'that URL' if holds_secret(place) else place}. Start a run to"
            " make it, or name another with --store."
        )
    return runtime


def is_agent_file(key: str) -> bool:
    return key.lower().endswith((".toml", ".json")) or os.path.isfile(key) or os.sep in key


def files_of(agent: str | None) -> list[str]:
    """The `--agent` that a later command needs again. An installed agent is found without."""
    return [agent] if agent is not None and is_agent_file(agent) else []


def find_agent(catalog: Catalog, key: str) -> Agent[Any]:
    """An agent by its file, its name or its hash."""
    return catalog.load_agent(key) if is_agent_file(key) else catalog.find_agent(key)


async def _from_application(app: str, stack: AsyncExitStack) -> Runtime:
    made = _find_factory(app)
    if callable(made) and not isinstance(made, AbstractAsyncContextManager):
        made = made()
    if inspect.isawaitable(made):
        made = await made
    if isinstance(made, Runtime):
        stack.push_async_callback(_close, made)
    elif isinstance(made, AbstractAsyncContextManager):
        made = await stack.enter_async_context(made)
    if not isinstance(made, Runtime):
        raise ConfigError(
            f"--app {app} gave a {type(made).__name__}. It must return a Runtime, or be an async"
            " context manager that yields one."
        )
    return made


async def _close(runtime: Runtime) -> None:
    if runtime.is_open:
        await runtime.__aexit__(None, None, None)


def _find_factory(app: str) -> Any:
    source, _, name = app.rpartition(":")
    if not source or not name or (source.startswith(".") and not source.endswith(".py")):
        raise ConfigError(f"--app {app} is not MODULE:FACTORY, such as shop.agents:make_runtime.")
    if source.endswith(".py") and not os.path.isfile(source):
        raise ConfigError(f"--app {app}: there is no file {source}.")
    try:
        module = import_source(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise  # An import inside the application failed, so show the traceback.
        raise ConfigError(f"--app {app}: there is no module {error.name}.") from None
    if not hasattr(module, name):
        raise ConfigError(f"--app {app}: {source} has no `{name}`.")
    return getattr(module, name)
