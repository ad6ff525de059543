"""Stores with one flaw each. `test_contract` runs this file, and expects failures."""

import asyncio
from dataclasses import replace

import pytest

from salvor_core.specs import RunQuery
from salvor_core.testing import StoreContract
from salvor_plugins.memory import MemoryStore


class Sound(MemoryStore):
    def another_driver(self):
        other = super().another_driver()
        other.__class__ = type(self)
        return other


class IgnoresEpochs(Sound):
    async def append(self, commits):
        epochs = {row.run_id: row.epoch for row in await self.runs(RunQuery())}
        commits = [replace(c, epoch=c.epoch and epochs.get(c.run_id, 1)) for c in commits]
        return await super().append(commits)


class KeepsRunsWhenClosed(Sound):
    async def close(self):
        pass


class ChecksClaimsBeforeLocking(Sound):
    async def append(self, commits):
        def trusted(change):
            return change._replace(guarded=change.guarded and seen[change.key] != change.expected)

        seen = {change.key: await self.claim(change.key) for c in commits for change in c.claims}
        await asyncio.sleep(0)
        commits = [replace(c, claims=list(map(trusted, c.claims))) for c in commits]
        return await super().append(commits)


class KeepsClaimsOfRefusedCommits(Sound):
    async def append(self, commits):
        refusals = await super().append(commits)
        for commit, refusal in zip(commits, refusals, strict=True):
            if refusal and commit.claims:
                self._tables.claims.setdefault(commit.claims[0].key, commit.claims[0].value)
        return refusals


class DropsUnreadMail(Sound):
    async def append(self, commits):
        commits = [replace(c, mail=len(await self.mail(c.run_id))) for c in commits]
        return await super().append(commits)


class CutsTextAtNul(Sound):
    async def documents(self, prefix):
        return await super().documents(prefix.partition("\0")[0])


class PagesForwardsOnly(Sound):
    async def runs(self, query):
        rows = await super().runs(replace(query, newest_first=False))
        return rows[::-1] if query.newest_first else rows


class TestStores(StoreContract):
    @pytest.fixture(params=[Sound, *Sound.__subclasses__()], ids=lambda kind: kind.__name__)
    def make_store(self, request):
        return request.param().another_driver
