"""The maintenance verbs of `Runtime`. None of them needs a run's code.

Each imports its modules on first use, since most processes never call one.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from ...context.waits import seconds_in
from ...log import SECOND
from ...specs import Clock, Store
from ...values import InvalidValue, to_json
from ..views import Run, run_uuid

if TYPE_CHECKING:
    from .results import Moved, Pruned, Verified

Names: TypeAlias = str | Iterable[str] | None


class Maintenance:
    """Part of `Runtime`. Where runs are chosen by id, labels and state, all must hold."""

    clock: Clock

    @property
    def store(self) -> Store:
        raise NotImplementedError

    async def get(self, run_id: str) -> Run[Any]:
        raise NotImplementedError

    async def verify(
        self, run_ids: Names = None, *, labels: Mapping[str, str] | None = None
    ) -> Verified:
        """Check each run's hash chain, its summary and the documents that it needs."""
        from .selection import RunFilter
        from .verifying import verify

        return await verify(self.store, RunFilter.of(run_ids, labels, None))

    async def delete(self, run_id: str, *, damaged: bool = False) -> None:
        """Remove a run that has ended, or a copy. Its claims stay, and its id is not used again.

        With `damaged`, a run that fails `verify` is removed whatever state it seems to be in.
        """
        from .deleting import Deleter

        await Deleter(self.store).delete(run_id, damaged)

    async def prune(
        self,
        run_ids: Names = None,
        *,
        older_than: float | timedelta | None = None,
        labels: Mapping[str, str] | None = None,
        state: Names = None,
        dry_run: bool = False,
        damaged: bool = False,
    ) -> Pruned:
        """Delete the chosen runs that have ended, and say why any of them had to be kept.

        `older_than` counts from a run's last event.
        """
        from .deleting import Deleter
        from .selection import RunFilter

        selection = RunFilter.of(run_ids, labels, state)
        if older_than is None and selection == RunFilter():
            raise InvalidValue("say which runs to prune; an age of 0 means all that have ended")
        if unfinished := [state for state in selection.states or () if not state.terminal]:
            raise InvalidValue(f"only runs that have ended are pruned, not {unfinished[0]} ones")
        if older_than is not None:
            if not seconds_in(older_than) and older_than:
                raise InvalidValue("an age cannot be negative")
            selection.idle_since = self.clock.now() - int(seconds_in(older_than) * SECOND)
        return await Deleter(self.store).prune(selection, dry_run, damaged)

    async def export_runs(
        self,
        path: str | os.PathLike[str],
        run_ids: Names = None,
        *,
        labels: Mapping[str, str] | None = None,
        state: Names = None,
        move: bool = False,
        all_claims: bool | None = None,
    ) -> Moved:
        """Write runs to a new file. Unfinished ones arrive as copies, which do nothing.

        With `move`, they end here and go on where the file is imported; if that is cut short or
        the file is lost, move them again. Runs that are being driven or are damaged are skipped,
        or refused if they were named.

        Other runs' claims go along in a move and in an export of everything, unless `all_claims`
        says otherwise. Their outputs go along only in an export of everything.
        """
        from .exporting import export_runs
        from .handing_over import handovers
        from .selection import RunFilter

        selection = RunFilter.of(run_ids, labels, state)
        if all_claims is None:
            all_claims = move or selection == RunFilter()
        elif move and not all_claims:
            raise InvalidValue(
                "a move takes every claim along, or its runs could repeat other runs' writes."
                " Leave out all_claims=False (--own-claims)"
            )
        async with handovers(self.store, self.clock) as hands:
            return await export_runs(
                self.store, Path(path), selection, all_claims, hands if move else None
            )

    async def import_runs(
        self,
        path: str | os.PathLike[str],
        *,
        take_over: bool = False,
        by: str | None = None,
        force: bool = False,
    ) -> Moved:
        """Add an exported file's runs to this store. All of it is checked before any is added.

        An unfinished run arrives as a copy unless it was moved. With `take_over` it goes on here
        all the same, so make sure that its original never will. That is refused, unless
        `force`, for a move that another store is known to have imported.
        """
        from .handing_over import handovers
        from .importing import import_runs

        async with handovers(self.store, self.clock) as hands:
            return await import_runs(self.store, Path(path), hands, take_over, to_json(by), force)

    async def take_over(
        self, run_id: str, *, by: str | None = None, force: bool = False
    ) -> Run[Any]:
        """Let a copy, or a run that was moved away, go on in this store. No other may drive it.

        A move that is known to have arrived is refused, unless `force`. This only records:
        `recover` or a worker goes on.
        """
        from .handing_over import handovers

        async with handovers(self.store, self.clock) as hands:
            await hands.take_over(run_uuid(run_id), to_json(by), force)
        return await self.get(run_id)
