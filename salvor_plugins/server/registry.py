"""Agent definitions that were posted. The store keeps their text, so they outlive the server."""

import asyncio
import logging
from typing import Any

from salvor_core import Agent, Json, Runtime, SalvorError, hash_value
from salvor_core.toolkit import pack, printable, unpack

from ..agent_files import parse_agent

# A key goes on with the agent's hash, a digest of its name, and the time. A stored document never
# changes, so each posting needs a new key.
_PREFIX = "registered:"

logger = logging.getLogger("salvor")


class Registry:
    def __init__(self, runtime: Runtime, trusted: bool) -> None:
        self._runtime, self._trusted = runtime, trusted
        # Each agent with its `format` and `definition`, by name and hash.
        self._posted: dict[tuple[str | None, str], tuple[Agent[Any], dict[str, Json]]] = {}
        self._newest: dict[str | None, str] = {}  # The hash that each name stands for.
        self._seen: set[str] = set()
        self._last_time = 0
        self._lock = asyncio.Lock()

    async def register(self, format: str, data: bytes) -> tuple[Agent[Any], bool]:
        """The agent, and whether it is new."""
        agent = await self._build(format, data)
        text = {"format": format, "definition": data.decode()}
        await self.refresh()
        async with self._lock:
            is_new = all(known.hash != agent.hash for _, known in self._runtime.catalog.agents())
            _, known_text = self._posted.get((agent.name, agent.hash), (None, None))
            if known_text != text or (agent.name and self._newest[agent.name] != agent.hash):
                # The key must sort after those that it replaces, even if another server's clock is
                # ahead.
                self._last_time = time = max(self._runtime.clock.now(), self._last_time + 1)
                key = f"{_PREFIX}{agent.hash}:{hash_value(agent.name)[-16:]}:{time:020}"
                await self._runtime.store.put_documents({key: pack(text)})
                self._seen.add(key)
                self._adopt(agent, text)
        return agent, is_new

    async def refresh(self) -> None:
        """Build what was registered before this server started, or with another server."""
        async with self._lock:
            stored = await self._runtime.store.documents(_PREFIX)
            latest = {key.rpartition(":")[0]: key for key in sorted(stored, key=_time_of)}
            for key in sorted(latest.values(), key=_time_of):
                if key in self._seen:
                    continue
                text, self._last_time = unpack(stored[key]), max(self._last_time, _time_of(key))
                try:
                    self._adopt(await self._build(text["format"], text["definition"]), text)
                except SalvorError as error:
                    agent_hash = ":".join(key.split(":")[1:3])
                    logger.warning("Agent %s is left out: %s", agent_hash, printable(str(error)))
                self._seen.add(key)  # Not sooner, because the caller may be cancelled.

    def text_of(self, agent: Agent[Any]) -> dict[str, Json] | None:
        """What was posted for this agent. None for one of the operator's."""
        posted, text = self._posted.get((agent.name, agent.hash), (None, None))
        return text if posted is agent else None

    async def find(self, hash_or_name: str) -> Agent[Any]:
        known = self._runtime.catalog.lookup_agent(hash_or_name)
        if known is None or any(known.handoff_targets()):  # Another server may have a target.
            await self.refresh()
        return self._runtime.catalog.find_agent(hash_or_name)

    async def _build(self, format: str, text: str | bytes) -> Agent[Any]:
        catalog = self._runtime.catalog
        return await asyncio.to_thread(  # It may wait for MCP servers to start.
            parse_agent,
            text,
            format,
            find_tool=catalog.find_tool,
            config=catalog.plugins.config,
            trusted=self._trusted,
        )

    def _adopt(self, agent: Agent[Any], text: dict[str, Json]) -> None:
        self._runtime.catalog.add_posted(agent)
        self._posted[agent.name, agent.hash] = agent, text
        self._newest[agent.name] = agent.hash


def _time_of(key: str) -> int:
    return int(key.rpartition(":")[2])
