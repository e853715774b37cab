"""An HTTP proxy in front of an S3 server, which injects errors, delays and dropped connections, and counts bytes."""

import http.client
import socket
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

DROP, LOSE_REPLY, CUT_REPLY = "drop", "lose the reply", "cut the reply"


@dataclass
class Request:
    method: str
    path: str
    query: str
    headers: object
    sent: int
    received: int = 0
    status: int = 0


class Proxy(ThreadingHTTPServer):
    """`fault(request)` may edit the headers or sleep. It returns None, a name above, or `(status, S3's error code)`."""

    daemon_threads, request_queue_size = True, 256

    def __init__(self, upstream, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.upstream, self.url = urlsplit(upstream).netloc, f"http://{host}:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def reset(self):
        self.fault, self.log, self.delay, self.bytes_per_second = lambda request: None, [], 0.0, float("inf")

    def handle_error(self, request, address):
        """Clients are killed on purpose."""

    @contextmanager
    def failing(self, matches, outcome, times=1):
        """The first `times` requests that match have this outcome. At least one must match."""
        hit, lock = [], threading.Lock()

        def fault(request):
            with lock:
                if len(hit) < times and matches(request):
                    hit.append(request)
                    return outcome

        self.fault = fault
        try:
            yield hit
        finally:
            self.fault = lambda request: None
        assert hit, "no request met the fault"


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def relay(self):
        proxy, target = self.server, urlsplit(self.path)
        length = int(self.headers.get("Content-Length") or 0)
        if len(body := self.rfile.read(length)) < length:
            return self.hang_up()
        proxy.log.append(request := Request(self.command, unquote(target.path), target.query, self.headers, length))
        time.sleep(proxy.delay + length / proxy.bytes_per_second)
        if (outcome := proxy.fault(request)) == DROP:
            return self.hang_up()
        if isinstance(outcome, tuple):
            text = f"<Error><Code>{outcome[1]}</Code><Message>Injected.</Message><Token-0>test-secret</Token-0></Error>"
            return self.answer(request, outcome[0], [("Content-Length", len(text))], text.encode())
        upstream = http.client.HTTPConnection(proxy.upstream)
        try:
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            began, content = time.monotonic(), reply.read()
        finally:
            upstream.close()
        if outcome == LOSE_REPLY:
            return self.hang_up()
        time.sleep(max(0, len(content) / proxy.bytes_per_second - (time.monotonic() - began)))
        dropped = ("connection", "transfer-encoding", *(() if self.command == "HEAD" else ("content-length",)))
        headers = [(name, value) for name, value in reply.getheaders() if name.lower() not in dropped]
        headers += [] if self.command == "HEAD" else [("Content-Length", len(content))]
        self.answer(request, reply.status, headers, content[: len(content) // 2] if outcome == CUT_REPLY else content)
        if outcome == CUT_REPLY:
            self.hang_up()

    def answer(self, request, status, headers, content):
        request.status, request.received = status, len(content)
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def hang_up(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
