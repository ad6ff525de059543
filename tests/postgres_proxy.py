"""A TCP proxy that loses connections at chosen moments."""

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit

from postgres_server import url_for


class Proxy:
    """`url` reaches the same database as the URL given. A marker is part of a request's SQL."""

    def __init__(self, url):
        self._target = urlsplit(url)
        self._links = {}
        self._traps = {}
        self.down = False
        self.traffic = []  # What clients have sent.

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = url_for(self._server.sockets[0].getsockname()[1], self._target.path[1:])
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        await asyncio.gather(*self._links, return_exceptions=True)

    def cut(self):
        for link in self._links:
            link.cancel()

    def lose_reply(self, marker):
        """Let the next such request take effect, then drop its connection. Await the result."""
        return self._trap(marker, None)

    def delay_request(self, marker, until):
        """Drop the client of the next such request, and pass it on only when `until` is set.

        The result resolves to the server's reply.
        """
        return self._trap(marker, until)

    def _trap(self, marker, until):
        reply = asyncio.get_running_loop().create_future()
        self._traps[marker.encode()] = reply, until
        return reply

    async def _serve(self, from_client, to_client):
        link = asyncio.current_task()
        self._links[link] = None
        to_server = replies = None
        try:
            with suppress(OSError, asyncio.CancelledError):
                if self.down:
                    return
                from_server, to_server = await asyncio.open_connection(
                    self._target.hostname, self._target.port
                )
                replies = asyncio.create_task(_copy(from_server, to_client))
                while data := await from_client.read(1 << 16):
                    self.traffic.append(data)
                    if marker := next((m for m in self._traps if m in data), None):
                        reply, until = self._traps.pop(marker)
                        replies.cancel()
                        await asyncio.wait([replies])
                        if until is not None:
                            to_client.close()
                            await until.wait()
                        to_server.write(data)
                        reply.set_result(await from_server.readuntil(b"Z\0\0\0\5I"))
                        return
                    to_server.write(data)
        finally:
            del self._links[link]
            to_client.close()
            if to_server is not None:
                replies.cancel()
                to_server.close()


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
    writer.close()
