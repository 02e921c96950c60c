"""An HTTP server on the loopback interface, in place of a download site."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer


def kept(cache):
    """The files in a cache, but for empty ones such as locks."""
    return [path for path in cache.rglob("*") if path.is_file() and path.stat().st_size]


@contextmanager
def serving(answer, headers=None, ranges=False):
    """Yields the base address and the list of requested paths. `answer(path)` gives `(status, body, length)`.

    The list `headers` gathers those of each request. With `ranges`, a request for the rest of a file is honoured.
    """
    requested = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested.append(self.path)
            status, body, length = answer(self.path)
            if headers is not None:
                headers.append(self.headers)
            start = int(self.headers.get("Range", "0").removeprefix("bytes=").rstrip("-")) if ranges else 0
            self.send_response(206 if start else status)
            if start:
                self.send_header("Content-Range", f"bytes {start}-{length - 1}/{length}")
            self.send_header("Content-Length", str(length - start))
            self.end_headers()
            with suppress(ConnectionError):  # a client may read only the headers
                self.wfile.write(body[start:])

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/", requested
        finally:
            server.shutdown()
