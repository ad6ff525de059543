"""A chat's side of the runtime: it acts on a conversation, and shows its runs in order.

The runs are found by their label and read through `stream`, so a reply shows the same whether this
process drives it, a worker does, or it answers a message that somebody else sent.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any

from ..journal import WrongState
from ..log import State
from ..runtime import Run, RunInfo, Runtime, Wait
from ..runtime.conversations import LABEL
from ..specs import Agent, Budgets
from ..values import InvalidValue, Json, brief_json
from .output import note
from .transcript import RunView, show_messages

_RECAP = 10  # Messages.
_POLL_SECONDS = 0.02


class Turns:
    def __init__(
        self,
        runtime: Runtime,
        agent: Agent[Any],
        name: str,
        labels: Mapping[str, str],
        budgets: Budgets | None,
        by: str | None,
    ) -> None:
        self.runtime, self._by = runtime, by
        self._agent, self._name, self._labels, self._budgets = agent, name, labels, budgets
        self._done: str | None = None  # The last run that has ended and been shown.
        self._views: dict[str, RunView] = {}
        self._stop = asyncio.Event()
        self._sent: Json = None

    async def recap(self) -> None:
        """Show the last messages before the open runs, which are then shown from their start."""
        messages = await self.runtime.conversation(self._name)
        for info in await self._unfinished():
            if wrong := self._labels.items() - info.labels.items():
                raise InvalidValue(
                    f"Conversation {brief_json(self._name)} does not have the label"
                    f" {brief_json('='.join(min(wrong)))}, so it may be somebody else's."
                )
            if info.state.terminal and not self._views:
                self._done = info.id
            else:
                self._views[info.id] = RunView()
        if self._views:  # Their open calls are shown as waits, not as part of the transcript.
            messages = await self.runtime.messages(self._done) if self._done else []
        if len(messages) > _RECAP:
            note(f"  [{len(messages) - _RECAP:,} earlier messages]")
        show_messages(messages[-_RECAP:])

    async def open_runs(self) -> list[Run[Any]]:
        """The runs that have not ended, oldest first."""
        await self._show(live=False)
        infos = await self._unfinished()
        return [await self.runtime.get(info.id) for info in infos if not info.state.terminal]

    async def send(self, message: Json) -> Run[Any]:
        self._sent = message
        return await self.runtime.send(
            self._agent, self._name, message, labels=self._labels, budgets=self._budgets
        )

    async def answer(self, wait: Wait, answer: Json) -> Run[Any]:
        return await self.runtime.resume(wait.run_id, answer, wait=wait.id, by=self._by)

    async def abandon(self, run_id: str) -> Run[Any]:
        return await self.runtime.abandon(run_id, "stopped in the chat", by=self._by)

    def stop(self) -> None:
        """Ask `showing` to stop the reply. Asking again stops it waiting for a write."""
        self._stop.set()

    async def showing(self, verb: Callable[[], Awaitable[Run[Any]]]) -> Run[Any] | None:
        """Carry out a verb, and show what comes of it. None if it was not waited for."""
        self._stop.clear()
        work = asyncio.ensure_future(verb())
        helpers = [asyncio.create_task(self._follow()), asyncio.create_task(self._obey())]
        try:
            await asyncio.wait([work, *helpers], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (work, *helpers):
                task.cancel()
            await asyncio.wait([work, *helpers])
        for task in helpers:
            if not task.cancelled():
                task.result()
        await self._show(live=False)
        return None if work.cancelled() else work.result()

    async def _obey(self) -> None:
        """Stop one reply at each request. Returns if asked again while a write is finishing."""
        writing = False
        while await self._stop.wait() and not writing:
            self._stop.clear()
            while not (runs := [r for r in await self._unfinished() if not r.state.terminal]):
                await asyncio.sleep(_POLL_SECONDS)  # The message is not recorded yet.
            with suppress(WrongState):  # It has just ended by itself.
                writing = "unresolved_write" in (await self.abandon(runs[0].id)).status
            if writing:
                note("  [waiting for the write under way; Ctrl-C again goes back to the prompt]")

    async def _follow(self) -> None:
        while True:
            await self._show(live=True)
            await asyncio.sleep(_POLL_SECONDS)

    async def _show(self, live: bool) -> None:
        """Show what is new, up to the first run that is open. If `live`, until that one rests."""
        for info in await self._unfinished():
            view = self._views.setdefault(info.id, RunView(typed=self._sent))
            if view.next_seq < info.event_count or (live and info.driven):
                items = self.runtime.stream(info.id, view.next_seq, offset=view.offsets)
                async with aclosing(items):
                    async for item in items:
                        view.show(item)
                        if view.next_seq >= info.event_count and (info.state.terminal or not live):
                            break
            view.end_line()
            if not info.state.terminal:
                return
            self._done = info.id
            del self._views[info.id]

    async def _unfinished(self) -> list[RunInfo]:
        """The conversation's runs that are open, or have not been shown to their end."""
        labelled = await self.runtime.list(labels={LABEL: self._name}, after=self._done)
        return [info for info in labelled if await self._belongs(info)]

    async def _belongs(self, info: RunInfo) -> bool:
        """Anybody may use the label, and a fork inherits it even if it does not replace its run."""
        if info.id in self._views:
            return True
        if info.forked_from:
            return (await self.runtime.info(info.forked_from)).state is State.ABANDONED
        return (
            info.after is not None or (await self.runtime.get(info.id)).conversation == self._name
        )
