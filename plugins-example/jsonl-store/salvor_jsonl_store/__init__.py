"""`jsonl://DIR`: a Salvor store in a JSON Lines file."""

from salvor_core.specs import ConfigError, Store, hookimpl


@hookimpl
def salvor_open_store(url: str) -> Store | None:
    if not url.startswith("jsonl://"):
        return None
    folder = url.removeprefix("jsonl://")
    if not folder:
        raise ConfigError("The URL jsonl:// names no folder. Write one such as jsonl://runs.")
    from .store import JsonlStore  # Salvor imports this module at every start, so it stays light.

    return JsonlStore(folder)
