"""A loopback HTTP server that fails some requests, and cuts others off in the middle."""

import contextlib
import http.server
import random
import re
import threading


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer(with_body=False)

    def do_GET(self):
        self._answer(with_body=True)

    def _answer(self, with_body):
        server = self.server
        path = server.folder / self.path.partition("?")[0].lstrip("/")
        server.requests += 1
        luck = server.draw.random()
        if not path.exists():
            return self.send_error(404)
        if luck < server.failing:
            server.failed += 1
            return self.send_error(server.status)
        data = path.read_bytes()
        wanted = server.has_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        body = data[int(wanted[1]) : int(wanted[2]) + 1] if wanted else data
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if with_body and luck > 1 - server.cutting:
            server.cut += 1
            body = body[: len(body) // 2]
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body if with_body else b"")
            server.sent += len(body) * with_body

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(folder, failing=0.0, cutting=0.0, has_ranges=True, status=503):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        vars(server).update(folder=folder, failing=failing, cutting=cutting, has_ranges=has_ranges, status=status)
        vars(server).update(draw=random.Random(0), requests=0, failed=0, cut=0, sent=0)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
