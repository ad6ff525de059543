"""`sqlite:///PATH`: the default store, one file that the processes of a machine can share."""

from typing import TYPE_CHECKING

from salvor_core.specs import ConfigError, Store, hookimpl, lazy_exports

if TYPE_CHECKING:
    from .store import SqliteStore

__all__ = ["SqliteStore"]
__getattr__ = lazy_exports(__name__, SqliteStore="store")


@hookimpl
def salvor_open_store(url: str) -> Store | None:
    if not url.startswith("sqlite:"):
        return None
    path = url.removeprefix("sqlite:///")  # Taken as it is: `?`, `#` and `%` are part of a name.
    if path in ("", url):
        raise ConfigError(
            "The SQLite URL names no file. Write sqlite:///relative.db or sqlite:////absolute.db."
        )
    from .store import SqliteStore

    return SqliteStore(path)
