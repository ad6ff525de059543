"""A scripted model behind the Messages API, for testing without a key."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from salvor_core.specs import hookimpl, lazy_exports

if TYPE_CHECKING:
    from .script import Script, load_script

__all__ = ["Script", "load_script", "serve"]
__getattr__ = lazy_exports(__name__, Script="script", load_script="script")


@contextmanager
def serve(
    script: Script,
    *,
    port: int = 0,
    delay_ms: int = 0,
    on_request: Callable[[int], None] | None = None,
) -> Iterator[str]:
    """Serve a script on a loopback port from a background thread, and yield the base URL.

    Port 0 takes a free one. `on_request` is given each request's number as it arrives.
    """
    from .server import MockServer

    with MockServer(script, port, delay_ms, on_request).running() as url:
        yield url


@hookimpl
def salvor_commands() -> list[Any]:
    from .command import mock_model

    return [mock_model]
