"""`postgresql://`: one store for the workers of many machines, and their dispatch."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from salvor_core.specs import Config, ConfigError, Dispatcher, Store, hookimpl

if TYPE_CHECKING:
    from .store import PostgresStore

__all__ = ["PostgresStore"]


@hookimpl
def salvor_open_store(url: str, config: Config) -> Store | None:
    if not url.startswith(("postgresql://", "postgres://")):
        return None
    options = {}
    if "postgres" in config:
        from .settings import options_from

        options = options_from(config)
    store: Store = _load("store").PostgresStore(url, **options)
    return store


@hookimpl
def salvor_dispatcher(store: Store) -> Dispatcher | None:
    module = sys.modules.get(f"{__name__}.store")  # Other stores' users need not import psycopg.
    if module is None or not isinstance(store, module.PostgresStore):
        return None
    dispatcher: Dispatcher = _load("dispatch").PostgresDispatcher(store)
    return dispatcher


def _load(module: str) -> ModuleType:
    try:
        return import_module(f"{__name__}.{module}")
    except ImportError as error:
        if error.name == "fcntl":
            raise ConfigError(
                "A Postgres store needs Linux or macOS. On Windows, use WSL."
            ) from None
        raise ConfigError(
            "A Postgres store needs the `postgres` extra: pip install 'salvor-core[postgres]'"
        ) from error


def __getattr__(name: str) -> object:
    if name == "PostgresStore":
        return _load("store").PostgresStore
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
