"""How streamed text is spelled in a store's buffer: frames of a length, a checksum and UTF-8.

The buffer is not synced, so a reader may find half a frame, a hole, or what a crash left there. The
checksum covers the call and the frame's position, and reading stops at the first that is wrong.
"""

import struct
from zlib import crc32

from ...log import AnyEvent

_HEADER = struct.Struct("<II")


def to_frame(intent: AnyEvent, position: int, text: str) -> bytes:
    body = text.encode(errors="surrogatepass")
    return _HEADER.pack(len(body), _checksum(intent, position, body)) + body


def read_frames(intent: AnyEvent, position: int, data: bytes) -> tuple[str, int]:
    """The text of the sound frames that `data` starts with, and how many bytes they take."""
    parts, used = [], 0
    while len(data) > (start := used + _HEADER.size):
        length, checksum = _HEADER.unpack_from(data, used)
        body = data[start : start + length]
        if len(body) < length or checksum != _checksum(intent, position + used, body):
            break
        parts.append(body.decode(errors="surrogatepass"))
        used = start + length
    return "".join(parts), used


def _checksum(intent: AnyEvent, position: int, body: bytes) -> int:
    # With the time, a store that was made afresh does not show the leftovers of the old one.
    return crc32(body, crc32(f"{intent.run_id} {intent.seq} {intent.at} {position}".encode()))
