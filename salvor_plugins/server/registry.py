"""Agent definitions that were posted. The store keeps their text, so they outlive the server."""

import asyncio
import logging
from typing import Any

from salvor_core import Agent, Runtime, SalvorError
from salvor_core.log import pack, unpack
from salvor_core.values import Json, printable

from ..agent_files import parse_agent

_PREFIX = "registered:"  # Then the agent's hash and the time: a stored document never changes.

logger = logging.getLogger("salvor")


class Registry:
    def __init__(self, runtime: Runtime, trusted: bool) -> None:
        self.texts: dict[str, dict[str, Json]] = {}  # `format` and `definition`, by hash.
        self._runtime, self._trusted = runtime, trusted
        self._posted: dict[str, Agent[Any]] = {}
        self._seen: set[str] = set()
        self._lock = asyncio.Lock()

    async def register(self, format: str, data: bytes) -> tuple[Agent[Any], bool]:
        """The agent, and whether it is new."""
        agent = await self._build(format, data)
        text = {"format": format, "definition": data.decode()}
        await self.refresh()
        async with self._lock:
            is_new = all(known.hash != agent.hash for _, known in self._runtime.catalog.agents())
            if self.texts.get(agent.hash) != text:
                key = f"{_PREFIX}{agent.hash}:{self._runtime.clock.now():020}"
                await self._runtime.store.put_documents({key: pack(text)})
                self._seen.add(key)
                self._adopt(agent, text)
        return agent, is_new

    async def refresh(self) -> None:
        """Build what was registered before this server started, or with another server."""
        async with self._lock:
            stored = await self._runtime.store.documents(_PREFIX)
            keys = sorted(stored, key=lambda key: key.rpartition(":")[2])
            latest = {key.rpartition(":")[0]: key for key in keys}
            for name, key in latest.items():
                if key in self._seen:
                    continue
                text = unpack(stored[key])
                try:
                    self._adopt(await self._build(text["format"], text["definition"]), text)
                except SalvorError as error:
                    agent_hash = name.removeprefix(_PREFIX)
                    logger.warning("Agent %s is left out: %s", agent_hash, printable(str(error)))
                self._seen.add(key)  # Not sooner, because the caller may be cancelled.

    async def find(self, hash_or_name: str) -> Agent[Any]:
        if self._runtime.catalog.lookup_agent(hash_or_name) is None:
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
        catalog = self._runtime.catalog
        # The last one added wins, and a caller must not displace an agent of the operator's.
        rivals = [
            known
            for _, known in catalog.agents()
            if self._posted.get(known.hash) is not known
            and (known.hash == agent.hash or (agent.name and known.name == agent.name))
        ]
        catalog.add(agent, *rivals)
        self._posted[agent.hash], self.texts[agent.hash] = agent, text
