"""A loopback web server whose replies a test makes, and a site with the quirks of real ones."""

import gzip
import hashlib
import re
import sys
import threading
import time
from dataclasses import dataclass, field
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote


@dataclass
class Request:
    method: str
    target: str
    headers: object
    body: bytes

    @property
    def path(self):
        return unquote(self.target.partition("?")[0])

    @property
    def query(self):
        return dict(parse_qsl(self.target.partition("?")[2]))


@dataclass
class Response:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    framing: str = "length"
    """Or "chunked", or "close"."""
    cut: bool = False
    """Hang up after half the body."""


def ranged(request, data, headers=None):
    """The reply of a server that honours Range."""
    headers = dict(headers or {})
    asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
    if not asked:
        return Response(200, data, headers)
    first, last = int(asked[1]), min(int(asked[2] or len(data)), len(data) - 1)
    if first > last:
        return Response(416, b"", {**headers, "Content-Range": f"bytes */{len(data)}"})
    headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
    return Response(206, data[first : last + 1], headers)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        mock = self.server.mock
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body)
        mock.log.append(request)
        response = (mock.before and mock.before(request)) or mock.answer(request)
        response = (mock.after and mock.after(request, response)) or response
        framing = {
            "length": {"Content-Length": len(response.body)},
            "chunked": {"Transfer-Encoding": "chunked"},
            "close": {"Connection": "close"},
        }[response.framing]
        self.send_response(response.status)
        for name, value in {**framing, **response.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            mock.bytes_sent += len(response.body) if response.status in (200, 206) else 0
            body = response.body
            if response.framing == "chunked":
                body = (b"%x\r\n%s\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
            self.close_connection |= response.cut
            self.wfile.write(body[: len(body) // 2] if response.cut else body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(*arguments)


class Mock:
    """`before(request)` may give a response instead of `answer`; `after(request, response)` may change it."""

    def __init__(self, tls=None):
        self.log = []
        self.bytes_sent = 0
        self.before = self.after = None
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.mock = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()

    def answer(self, request):
        return Response(404)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class Site(Mock):
    """Serves `files`, by path and query or else by path, as well as its `quirks` let it."""

    def __init__(self, tls=None):
        super().__init__(tls)
        self.files = {}
        self.quirks = set()
        self._modified = int(time.time()) - 10_000

    def put(self, name, data, modified=None):
        """By default each version is a second younger than the last, and long settled."""
        self._modified += 1
        self.files["/" + name] = (data, modified or self._modified)
        return f"{self.url}/{name}"

    def answer(self, request):
        quirks = self.quirks
        if request.method == "HEAD" and "HEAD refused" in quirks:
            return Response(403)
        if request.method == "HEAD" and "HEAD hung up on" in quirks:
            raise ConnectionResetError
        if request.method == "HEAD" and "HEAD says empty" in quirks:
            return Response(200)
        data, modified = self.files.get(request.target) or self.files.get(request.path, (None, None))
        if data is None:
            return Response(404)
        etag = ("W/" if "weak ETag" in quirks else "") + f'"{hashlib.md5(data).hexdigest()}"'
        headers = {} if "no ETag" in quirks else {"ETag": etag}
        if "no time" not in quirks:
            headers["Last-Modified"] = formatdate(modified, usegmt=True)
        wanted = request.headers.get("If-Match")
        refused = wanted != etag or "weak ETag" in quirks or "If-Match refused" in quirks
        if wanted and refused and "If-Match ignored" not in quirks:
            return Response(412)
        if "gzip" in quirks:
            data, headers["Content-Encoding"] = gzip.compress(data, mtime=0), "gzip"
        if "stored size" in quirks and request.method == "HEAD":
            data = gzip.compress(data)
        if "short ranges" in quirks and (
            asked := re.match(r"bytes=(\d+)-(\d+)", request.headers["Range"] or "")
        ):
            last = min(int(asked[2]), int(asked[1]) + 30_000)
            request.headers.replace_header("Range", f"bytes={asked[1]}-{last}")
        response = (
            Response(200, data, headers) if "Range ignored" in quirks else ranged(request, data, headers)
        )
        if "bare ranges" in quirks and response.status == 206:
            response.headers = {"Content-Range": response.headers["Content-Range"]}
        response.framing = "chunked" if "chunked" in quirks else "close" if "unframed" in quirks else "length"
        return response
