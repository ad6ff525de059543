"""Server-sent events, split from bytes: splitting text would also break lines at U+2028."""


class EventSplitter:
    """Turns chunks into the `data` of each complete event. A cut-off event is never given out."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        pieces = chunk.removeprefix(b"\n" if self._after_cr else b"").splitlines(keepends=True)
        self._after_cr = chunk.endswith(b"\r")
        events = []
        for piece in pieces:
            self._line += piece
            if not piece.endswith((b"\n", b"\r")):
                break
            line = bytes(self._line).rstrip(b"\r\n").removeprefix(b"\xef\xbb\xbf")
            self._line.clear()
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif line.startswith(b"error:"):  # As llama.cpp has reported a failure.
                self._data.append(b'{"error":%s}' % line[6:])
            elif not line:
                if event := b"\n".join(self._data).strip():
                    events.append(event)
                self._data.clear()
        return events
