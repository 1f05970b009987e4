"""A loopback HTTP server that fails some requests, and cuts others off in the middle: at random, or as it is told."""

import contextlib
import gzip
import http.server
import random
import re
import threading
import urllib.parse
import zlib

CUT = "cut"
SILENT = "silent"
EMPTY = "empty"


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer(with_body=False)

    def do_GET(self):
        self._answer(with_body=True)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self._answer(with_body=True)

    def _answer(self, with_body):
        server = self.server
        path = server.folder / urllib.parse.unquote(self.path.partition("?")[0].lstrip("/"))
        server.requests += 1
        server.seen.append(self)
        luck = server.draw.random()
        fault = server.fault(self)
        if fault == SILENT:
            return server.closing.wait(30)
        if isinstance(fault, tuple):
            return self._refuse(*fault)
        if not path.exists():
            return self._refuse(404, {})
        if luck < server.failing:
            server.failed += 1
            return self._refuse(server.status, {})
        body = self._send_headers(b"" if fault == EMPTY else path.read_bytes())
        if with_body and (fault == CUT or luck > 1 - server.cutting):
            server.cut += 1
            body = body[: len(body) // 2]
        server.sent += len(body) * with_body
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body if with_body else b"")

    def _send_headers(self, data):
        server = self.server
        headers = {"ETag": f'"{zlib.crc32(data) + server.requests * server.changes_etags}"'}
        if server.gzips and "gzip" in self.headers.get("Accept-Encoding", ""):
            data = gzip.compress(data)
            headers["Content-Encoding"] = "gzip"
        wanted = server.has_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        body = data[int(wanted[1]) : int(wanted[2]) + 1] if wanted else data
        self.send_response(206 if wanted else 200)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def _refuse(self, status, headers):
        """Send an error page that echoes the request, secrets included, as some servers' do."""
        echo = f"{self.path} {self.headers}".encode()
        self.send_response(status, f"No {self.path}")
        for name, value in ({"Content-Length": len(echo)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(echo[: headers.get("Content-Length")] if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(folder, failing=0.0, cutting=0.0, has_ranges=True, status=503, gzips=False):
    """Serve `folder`. The fraction `failing` of requests get `status`, and the fraction `cutting` only half a body.

    To choose the faults instead, set `server.fault` to a function of the request. It returns None, CUT, SILENT, EMPTY,
    or a status and headers.
    """
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        vars(server).update(folder=folder, failing=failing, cutting=cutting, has_ranges=has_ranges, status=status)
        vars(server).update(draw=random.Random(0), requests=0, failed=0, cut=0, sent=0, seen=[], gzips=gzips)
        vars(server).update(fault=lambda request: None, closing=threading.Event(), changes_etags=False)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def on_gets(*faults):
    """Return a `server.fault` that gives each GET the next of `faults`, and none once they have run out."""
    left = list(faults)
    return lambda request: left.pop(0) if left and request.command == "GET" else None
