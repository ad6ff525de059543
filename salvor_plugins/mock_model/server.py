"""The HTTP side of the scripted model."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from salvor_core import Json
from salvor_core.specs import ConfigError
from salvor_core.toolkit import MAX_VALUE_BYTES, decode, serialize

from .events import stream_events
from .script import Miss, Script


class MockServer(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024

    def __init__(
        self, script: Script, port: int, delay_ms: int, on_request: Callable[[int], None] | None
    ) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise ConfigError(
                f"cannot listen on port {port}: {error.strerror}; choose another, or 0 for any"
            ) from None
        self.script = script
        self._delay_seconds = delay_ms / 1000
        self._on_request = on_request
        self._requests = 0
        self._counting = threading.Lock()
        self._stopped = threading.Event()

    @contextmanager
    def running(self) -> Iterator[str]:
        thread = threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{self.server_address[1]}"
        finally:
            self._stopped.set()
            self.shutdown()
            self.server_close()

    def announce_and_delay(self) -> None:
        with self._counting:
            self._requests += 1
            if self._on_request:
                self._on_request(self._requests)
        self._stopped.wait(self._delay_seconds)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # Killing the client is the point.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: MockServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self._refuse(404, "not_found_error", "this server answers only POST /v1/messages")

    def do_POST(self) -> None:
        length = self.headers.get("content-length", "")
        if not length.isdecimal() or int(length[:20]) > MAX_VALUE_BYTES:
            self.close_connection = True
            self._refuse(400, "invalid_request_error", "send a content-length of at most 64 MB")
            return
        body = self.rfile.read(int(length))
        if self.path.partition("?")[0] != "/v1/messages":
            self.do_GET()
            return
        self.server.announce_and_delay()
        try:
            request = decode(body)
            if not isinstance(request["messages"], list):
                raise TypeError
            response = self.server.script.answer(request, body)
        except Miss as miss:
            self._refuse(500, miss.code, str(miss))
        except (ValueError, TypeError, LookupError, RecursionError):
            self._refuse(400, "invalid_request_error", "the body is not a Messages request")
        else:
            if request.get("stream"):
                events = b"".join(map(_frame, stream_events(response)))
                self._send(200, "text/event-stream", events)
            else:
                self._send(200, "application/json", serialize(response))

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _refuse(self, status: int, kind: str, message: str) -> None:
        error = {"type": "error", "error": {"type": kind, "message": message}}
        self._send(status, "application/json", serialize(error))

    def _send(self, status: int, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(body)))
        self.send_header("x-should-retry", "false")  # The same request gets the same answer.
        self.end_headers()
        self.wfile.write(body)


def _frame(event: Json) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), serialize(event))
