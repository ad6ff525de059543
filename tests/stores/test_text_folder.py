"""The files that hold streamed text beside a SQLite store."""

import os
import stat
from contextlib import aclosing

import pytest

from salvor_core.specs import StoreError, TextKey, TextPiece

KEY = TextKey("../r", 1)


@pytest.mark.parametrize(("mode", "folder_mode"), [(0o600, 0o700), (0o660, 0o770), (0o640, 0o750)])
async def test_text_has_the_stores_permissions_and_leaves_nothing(
    open_sqlite, path, mode, folder_mode
):
    store, folder = await open_sqlite(), path.with_name("salvor.db-text")
    path.chmod(mode)
    if os.geteuid() == 0:
        os.chown(path, 12345, 12345)
    async with aclosing(store.open_text()) as buffer:
        await buffer.write([TextPiece(KEY, 0, b"private")])
        found = [each.stat() for each in (folder, *folder.iterdir())]
        assert [stat.S_IMODE(each.st_mode) for each in found] == [folder_mode, mode]
        assert {each.st_uid for each in found} == {path.stat().st_uid}
        await buffer.drop([KEY])
    assert not folder.exists()


async def test_a_link_in_place_of_the_folder_is_not_followed(open_sqlite, path, tmp_path):
    store, elsewhere = await open_sqlite(), tmp_path / "elsewhere"
    elsewhere.mkdir()
    (theirs := elsewhere / "r.1").write_text("theirs")
    path.with_name("salvor.db-text").symlink_to(elsewhere)
    async with aclosing(store.open_text()) as buffer:
        with pytest.raises(StoreError, match="not a folder of the store's owner"):
            await buffer.write([TextPiece(KEY, 0, b"private")])
        assert await buffer.read({TextKey("r", 1): 0}) == {}
        await buffer.drop([TextKey("r", 1)])
    assert list(elsewhere.iterdir()) == [theirs]
