"""Streamed text, in an unlogged table. It has its own connection, so no commit waits for it."""

from collections.abc import Collection, Mapping, Sequence

from salvor_core.specs import TextBuffer, TextKey, TextPiece

from .connections import Address, Connections

_WRITE = """WITH kept AS (
    INSERT INTO salvor.text
    SELECT * FROM unnest($1::text[], $2::integer[], $3::bigint[], $4::bytea[])
    ON CONFLICT DO NOTHING
) SELECT set_config('synchronous_commit', 'off', true)"""
_READ = "SELECT * FROM salvor.read_text($1::text[], $2::integer[], $3::bigint[]) ORDER BY start"
_KEYS = "SELECT * FROM salvor.text_keys($1::text[])"
_DROP = "SELECT salvor.drop_text($1::text[], $2::integer[])"


class PostgresText(TextBuffer):
    def __init__(self, address: Address) -> None:
        self._connections = Connections(address, 1)

    async def write(self, pieces: Sequence[TextPiece]) -> None:
        keys = _columns([piece.key for piece in pieces])
        positions, data = [p.position for p in pieces], [p.data for p in pieces]
        await self._connections.fetch(_WRITE, (*keys, positions, data))

    async def read(self, positions: Mapping[TextKey, int]) -> Mapping[TextKey, bytes]:
        rows = await self._connections.fetch(_READ, (*_columns(positions), [*positions.values()]))
        found: dict[TextKey, bytearray] = {}
        for run_id, seq, start, body in rows:
            data = found.setdefault(key := TextKey(run_id, seq), bytearray())
            if start == positions[key] + len(data):  # Or the server has lost what came before.
                data += body
        return {key: bytes(data) for key, data in found.items() if data}

    async def keys(self, run_ids: Collection[str] | None = None) -> Collection[TextKey]:
        rows = await self._connections.fetch(_KEYS, [None if run_ids is None else list(run_ids)])
        return [TextKey(*row) for row in rows]

    async def drop(self, keys: Collection[TextKey]) -> None:
        # In one order, so that two who drop the same text cannot deadlock.
        await self._connections.fetch(_DROP, _columns(sorted(keys)))

    async def aclose(self) -> None:
        await self._connections.close()


def _columns(keys: Collection[TextKey]) -> tuple[list[str], list[int]]:
    return [key.run_id for key in keys], [key.seq for key in keys]
