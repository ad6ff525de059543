"""Loading an agent from a file, from text, or from a fixture's folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from salvor_core import Agent, Json
from salvor_core.specs import Config
from salvor_core.toolkit import parse_json

from .definition import Definition, FindTool
from .reading import located, read_text


def load_agent(
    path: str | os.PathLike[str],
    *,
    find_tool: FindTool | None = None,
    config: Config | None = None,
    connect: bool = True,
) -> Agent[Any]:
    """Build the agent that a file defines. `find_tool` serves the names in its `tools`.

    With `connect=False` no MCP server is started, so an agent that has servers lacks their tools
    and does not have its real hash.
    """
    return Definition.read(Path(path)).build(find_tool, config, connect=connect)


def parse_agent(
    text: str | bytes,
    format: str,
    *,
    base_dir: str | os.PathLike[str] = ".",
    find_tool: FindTool | None = None,
    config: Config | None = None,
    trusted: bool = False,
) -> Agent[Any]:
    """Build an agent from the text of a definition, whose `format` is `toml` or `json`.

    Unless it is `trusted`, it may not start a command, read a file, name an environment variable
    or choose a URL.
    """
    definition = Definition(text, format, "the agent definition", Path(base_dir), trusted=trusted)
    return definition.with_handoffs({}).build(find_tool, config)


def describe_agent(path: str | os.PathLike[str]) -> dict[str, Json]:
    """Check a file and those it refers to, and summarise it. Starts nothing, finds no tools."""
    return Definition.read(Path(path)).summary()


@contextmanager
def open_fixture(
    directory: str | os.PathLike[str],
    *,
    find_tool: FindTool | None = None,
    config: Config | None = None,
) -> Iterator[tuple[Agent[Any], Json]]:
    """Yield the agent and the input of a fixture, while its `model.json` answers as the model."""
    from ..anthropic import AnthropicClient
    from ..mock_model import load_script, serve

    folder = Path(directory)
    definition = Definition.read(folder / "agent.toml")
    with located(str(folder / "input.json")):
        input = parse_json(read_text(folder / "input.json"), str(folder / "input.json"))
    script = load_script(folder / "model.json", fixture=True)
    with serve(script) as url:
        # Scripts speak Messages whatever the model is, and have no use for the user's real key.
        client = AnthropicClient(base_url=url, api_key="scripted", max_retries=0)
        yield definition.build(find_tool, config, client=client), input
