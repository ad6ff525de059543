"""A loopback HTTP server for a vendor's rules (see `vendors`), with faults that tests queue up."""

import json
import threading
import uuid
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer


class Rejected(Exception):
    def __init__(self, message, status=400):
        super().__init__(message)
        self.status = status


def require(condition, message, status=400):
    if not condition:
        raise Rejected(message, status)


@dataclass
class Raw:
    """An answer exactly as it goes on the wire."""

    body: bytes = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    ending: str = "clean"  # Or "drop" to close the socket mid-body, or "hang".


def failure(status, message="no", kind="api_error", headers=None, **fields):
    error = {"type": "error", "error": {"type": kind, "message": message, **fields}}
    return Raw(json.dumps(error).encode(), status, headers or {})


def whole(body):
    return Raw(json.dumps(body).encode(), headers={"content-type": "application/json"})


def sse(events):
    texts = (e if isinstance(e, str) else json.dumps(e, ensure_ascii=False) for e in events)
    return "".join(f"data: {text}\n\n" for text in texts).encode()


class StandIn(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(self, vendor):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.vendor = vendor
        self.queued = deque()  # Answers to give before the vendor's own.
        self.requests, self.headers, self.rejections = [], [], []
        self.pages, self.asked = {}, []  # What other paths answer, and those that were asked for.
        self.connections = 0
        self.before_answer = lambda body: None
        self.closing = threading.Event()
        # Rate limits are kept by URL, and a port number may come round again.
        self.root = f"/{uuid.uuid4().hex[:8]}"
        self.url = f"http://127.0.0.1:{self.server_address[1]}{self.root}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def process_request(self, request, address):
        self.connections += 1
        super().process_request(request, address)

    def answer(self, path, headers, body):
        self.requests.append(body)
        self.headers.append(headers)
        try:
            require(path == self.root + self.vendor.path, f"no route {path}", 404)
            self.vendor.check(headers, body)
        except Rejected as rejected:
            self.rejections.append(str(rejected))
            return failure(rejected.status, str(rejected), "invalid_request_error")
        self.before_answer(body)
        return self.queued.popleft() if self.queued else Raw(sse(self.vendor.events(body)))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self.server.asked.append(path := self.path.removeprefix(self.server.root))
        self.send(self.server.pages.get(path, Raw(status=404)))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path.removeprefix(self.server.root) in self.server.pages:
            return self.do_GET()
        headers = {k.lower(): v for k, v in self.headers.items()}
        return self.send(self.server.answer(self.path, headers, body))

    def send(self, raw):
        self.send_response(raw.status)
        kind = "text/event-stream" if raw.status == 200 else "application/json"
        headers = {"content-type": kind, "transfer-encoding": "chunked"} | raw.headers
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        for start in range(0, len(raw.body), 251):  # Across lines and characters.
            piece = raw.body[start : start + 251]
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        if raw.ending == "hang":
            self.server.closing.wait()
        if raw.ending == "clean":
            self.wfile.write(b"0\r\n\r\n")
        else:
            self.close_connection = True

    def log_message(self, *_):
        pass
