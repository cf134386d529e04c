"""What Google Cloud Storage has and its emulator lacks: generations, conditions, transcoding and pages."""

import gzip
import itertools
import json
import re
from typing import NamedTuple

from tests.backends.mock import Mock, Response, ranged

TOKEN = "gcs-secret-token"


class Stored(NamedTuple):
    data: bytes
    generation: str
    encoding: str | None


def _json(value):
    return Response(200, json.dumps(value).encode())


class Gcs(Mock):
    """One bucket, `b`. With `versioned`, replaced generations can still be read."""

    def __init__(self):
        super().__init__()
        self.objects = {}
        self.history = {}
        self.sessions = {}
        self.versioned = False
        self.chunk_bytes = 256 << 10
        self.options = {"endpoint_url": self.url, "token": TOKEN}
        self._numbers = map(str, itertools.count(1000))

    def put(self, key, data, encoding=None):
        stored = self.objects[key] = Stored(data, next(self._numbers), encoding)
        self.history[key, stored.generation] = stored
        return f"gs://b/{key}"

    def _row(self, key):
        data, generation, encoding = self.objects[key]
        row = {
            "name": key,
            "size": str(len(data)),
            "generation": generation,
            "updated": "2024-01-02T03:04:05.678Z",
        }
        return row | ({"contentEncoding": encoding} if encoding else {})

    def answer(self, request):
        query, key = request.query, request.path.partition("/b/b/o/")[2]
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return Response(401, b'{"error": {"message": "Invalid Credentials"}}')
        if "upload_id" in query:
            return self._chunk(request, self.sessions[query["upload_id"]])
        if query.get("uploadType") == "resumable":
            self.sessions[name := f"session-secret-{next(self._numbers)}"] = {**query, "data": b""}
            return Response(headers={"Location": f"{self.url}/upload?upload_id={name}"})
        if "uploadType" in query:
            return self._publish(query, request.body)
        if not key:
            return self._list(query)
        if query.get("alt") == "media":
            return self._media(request, key, query["generation"])
        return _json(self._row(key)) if key in self.objects else Response(404)

    def _list(self, query):
        names = sorted(key for key in self.objects if key.startswith(query.get("prefix", "")))
        start = int(query.get("pageToken", 0))
        more = {"nextPageToken": str(start + 2)} if start + 2 < len(names) else {}
        return _json({"items": [self._row(key) for key in names[start : start + 2]], **more})

    def _media(self, request, key, generation):
        stored = self.history.get((key, generation))
        if stored is None or not (self.versioned or stored is self.objects.get(key)):
            return Response(404)
        headers = {"x-goog-generation": generation}
        if stored.encoding and "gzip" not in request.headers["Accept-Encoding"]:
            return Response(200, gzip.decompress(stored.data), headers, framing="chunked")
        return ranged(
            request, stored.data, headers | ({"Content-Encoding": "gzip"} if stored.encoding else {})
        )

    def _publish(self, query, data):
        current = self.objects[query["name"]].generation if query["name"] in self.objects else "0"
        if query.get("ifGenerationMatch", current) != current:
            return Response(412)
        self.put(query["name"], data)
        return _json(self._row(query["name"]))

    def _chunk(self, request, session):
        if request.method == "DELETE":
            del self.sessions[request.query["upload_id"]]
            return Response(499)
        if "result" not in session:
            first, total = re.fullmatch(
                r"bytes (?:(\d+)-\d+|\*)/(.+)", request.headers["Content-Range"]
            ).groups()
            have = len(session["data"])
            if int(first or have) > have or (total == "*" and len(request.body) % self.chunk_bytes):
                return Response(400)
            # As the real store may, it takes only some of a chunk.
            session["data"] += request.body[have - int(first or have) :][
                : self.chunk_bytes if total == "*" else None
            ]
            if total != str(len(session["data"])):
                return Response(308, headers={"Range": f"bytes=0-{len(session['data']) - 1}"})
            session["result"] = self._publish(session, session["data"])
        return session["result"]
