"""Agents defined in TOML or JSON files."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from salvor_core import Json
from salvor_core.specs import Agent, Config, hookimpl, lazy_exports

if TYPE_CHECKING:
    from .definition import FindTool
    from .loading import describe_agent, load_agent, open_fixture, parse_agent
    from .reading import AgentFileError

__all__ = ["AgentFileError", "describe_agent", "load_agent", "open_fixture", "parse_agent"]
__getattr__ = lazy_exports(
    __name__,
    AgentFileError="reading",
    describe_agent="loading",
    load_agent="loading",
    open_fixture="loading",
    parse_agent="loading",
)


@hookimpl
def salvor_load_agent(path: Path, find_tool: FindTool, config: Config) -> Agent[Any] | None:
    from .loading import load_agent

    return load_agent(path, find_tool=find_tool, config=config) if _is_ours(path) else None


@hookimpl
def salvor_describe_agent(path: Path) -> dict[str, Json] | None:
    from .loading import describe_agent

    return describe_agent(path) if _is_ours(path) else None


@hookimpl
def salvor_open_fixture(
    directory: Path, find_tool: FindTool, config: Config
) -> AbstractContextManager[tuple[Agent[Any], Json]]:
    from .loading import open_fixture
    from .reading import AgentFileError

    if not (directory / "agent.toml").exists():  # A refusal, so that another plugin may answer.
        raise AgentFileError(f"{directory / 'agent.toml'} does not exist, and a fixture needs it")
    return open_fixture(directory, find_tool=find_tool, config=config)


def _is_ours(path: Path) -> bool:
    return path.suffix.lower() in (".toml", ".json")
