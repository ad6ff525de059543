"""The optional buffer for streamed text. These tests are skipped for a store that has none."""

from collections.abc import AsyncIterator
from contextlib import aclosing

import pytest

from ...specs import Store, TextBuffer, TextKey, TextPiece
from .steps import Fixtures

FIRST, SECOND, ANOTHER = TextKey("r", 1), TextKey("r", 12), TextKey("r.1", 2)


def _buffer_of(store: Store) -> "aclosing[TextBuffer]":
    if (buffer := store.open_text()) is None:
        pytest.skip("the store has no buffer for streamed text")
    return aclosing(buffer)


class StreamedText(Fixtures):
    @pytest.fixture
    async def writer(self, store: Store) -> AsyncIterator[TextBuffer]:
        async with _buffer_of(store) as buffer:
            yield buffer

    @pytest.fixture
    async def reader(self, other: Store) -> AsyncIterator[TextBuffer]:
        async with _buffer_of(other) as buffer:
            yield buffer

    async def test_text_is_read_elsewhere_from_the_end_of_any_piece(
        self, writer: TextBuffer, reader: TextBuffer
    ) -> None:
        assert await reader.read({FIRST: 0}) == {}
        every_byte = bytes(range(256))
        await writer.write([TextPiece(FIRST, 0, every_byte), TextPiece(SECOND, 0, b"two")])
        await writer.write([TextPiece(FIRST, 256, b"more"), TextPiece(ANOTHER, 0, b"three")])
        found = await reader.read({FIRST: 0, SECOND: 0, TextKey("r", 2): 0})
        assert found == {FIRST: every_byte + b"more", SECOND: b"two"}
        assert await reader.read({FIRST: 256, SECOND: 3}) == {FIRST: b"more"}

    async def test_a_piece_that_is_sent_again_is_kept_once(
        self, writer: TextBuffer, reader: TextBuffer
    ) -> None:
        for position, data in [(0, b"ab"), (0, b"ab"), (2, b"cd"), (2, b"cd")]:
            await writer.write([TextPiece(FIRST, position, data)])
        assert await reader.read({FIRST: 0}) == {FIRST: b"abcd"}

    async def test_anybody_can_list_text_and_drop_it(
        self, writer: TextBuffer, reader: TextBuffer
    ) -> None:
        await reader.drop([FIRST])
        await writer.write([TextPiece(key, 0, b"a") for key in (FIRST, SECOND, ANOTHER)])
        await writer.write([TextPiece(FIRST, 1, b"b")])
        assert sorted(await reader.keys()) == [FIRST, SECOND, ANOTHER]
        assert sorted(await reader.keys({"r", "absent"})) == [FIRST, SECOND]
        assert not await reader.keys(set())
        await reader.drop([FIRST, ANOTHER, TextKey("absent", 1)])
        assert list(await writer.keys()) == [SECOND]
        assert await writer.read({FIRST: 0, SECOND: 0}) == {SECOND: b"a"}

    async def test_text_goes_on_after_its_start_is_lost(
        self, writer: TextBuffer, reader: TextBuffer
    ) -> None:
        await writer.write([TextPiece(FIRST, 0, b"ab")])
        await reader.drop([FIRST])
        await writer.write([TextPiece(FIRST, 2, b"cd")])
        assert await reader.read({FIRST: 2}) == {FIRST: b"cd"}
        assert list(await reader.keys()) == [FIRST]
