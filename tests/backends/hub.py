"""A stand-in for the Hugging Face Hub: its tree, resolve and commit API, and a CDN on another origin."""

import base64
import hashlib
import json
import re
import threading
from urllib.parse import quote, unquote

from tests.backends.mock import Mock, Response, ranged

TOKEN = "hf_testtoken"
LARGE_BYTES = 1000  # Files from this size on are kept as in LFS, and served by the CDN.
PAGE = 3

_REPO = r"(?P<repo>[^/]+/[^/]+)"
_API = re.compile(
    rf"/api/(?P<kind>\w+)/{_REPO}(?:/(?P<verb>[\w-]+)(?:/(?P<revision>[^/]+)(?:/(?P<path>.*))?)?)?"
)
_RESOLVE = re.compile(rf"/(?:(?P<kind>datasets)/)?{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
_BUCKET_RESOLVE = re.compile(rf"/buckets/{_REPO}/resolve/(?P<path>.+)")


def _git_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _sha256(data):
    return hashlib.sha256(data).hexdigest()


def _xet_hash(data):
    return _sha256(b"xet" + data)


def _json(value, headers=None):
    return Response(200, json.dumps(value).encode(), headers or {})


def _missing(code):
    return Response(404, b"{}", {"X-Error-Code": code})


class Cdn(Mock):
    def __init__(self):
        super().__init__()
        self.blobs = {}
        self.signature = "cdnsecret1"
        """Changing it makes the links that were given out expire."""

    def answer(self, request):
        if request.query.get("Signature") != self.signature or request.headers["Authorization"]:
            return Response(403)
        return ranged(request, self.blobs[request.path[1:]], {"ETag": '"not-the-hash"'})

    def link(self, data):
        self.blobs[_sha256(data)] = data
        return f"{self.url}/{_sha256(data)}?Signature={self.signature}"


class Hub(Mock):
    """All repositories are private. `revisions` maps (kind, repository, revision) to its files."""

    def __init__(self):
        super().__init__()
        self.cdn = Cdn()
        self.revisions = {}
        self.heads = {}
        self.renamed = {}
        self._lock = threading.Lock()

    def __exit__(self, *_):
        self.cdn.__exit__()
        super().__exit__()

    def commit(self, repo, changes, kind="datasets", branch="main"):
        """None deletes a file. Gives the commit's hash."""
        files = {**self.revisions.get((kind, repo, branch), {}), **changes}
        files = {path: data for path, data in files.items() if data is not None}
        commit = self.heads[kind, repo, branch] = hashlib.sha1(b"%d" % len(self.revisions)).hexdigest()
        self.revisions[kind, repo, branch] = self.revisions[kind, repo, commit] = files
        return commit

    def answer(self, request):
        target = request.target.partition("?")[0]
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return Response(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        found = _API.fullmatch(target) or _BUCKET_RESOLVE.fullmatch(target) or _RESOLVE.fullmatch(target)
        if not found:
            return Response(404)
        parts = {name: unquote(value) for name, value in found.groupdict().items() if value}
        repo, verb, path = parts["repo"], parts.get("verb", "resolve"), parts.get("path", "")
        if repo in self.renamed:
            return Response(307, headers={"Location": request.target.replace(repo, self.renamed[repo])})
        kind = "buckets" if found.re is _BUCKET_RESOLVE else parts.get("kind", "models")
        revision = parts.get("revision", "main")
        if kind == "buckets" and found.re is _API:
            revision, path = "main", "/".join(filter(None, [parts.get("revision"), path]))
        with self._lock:
            if (kind, repo, "main") not in self.revisions:
                return _missing("RepoNotFound")
            if (files := self.revisions.get((kind, repo, revision))) is None:
                return _missing("RevisionNotFound")
            head = self.heads.get((kind, repo, revision), revision)
            if found.re is not _API:
                return self._resolve(request, files.get(path), head, kind)
            if verb == "tree":
                return self._tree(request, files, path, kind)
            if verb == "preupload":
                modes = {"uploadMode": "regular", "shouldIgnore": False}
                return _json({"files": [{**file, **modes} for file in json.loads(request.body)["files"]]})
            if verb == "commit":
                return self._commit(request, kind, repo, revision)
            return _json({"id": repo, "sha": head})

    def _resolve(self, request, data, head, kind):
        if data is None:
            return _missing("EntryNotFound")
        if len(data) < LARGE_BYTES and kind != "buckets":
            return ranged(request, data, {"ETag": f'"{_git_id(data)}"', "X-Repo-Commit": head})
        headers = {"X-Linked-Size": len(data), "X-Xet-Hash": _xet_hash(data), "Location": self.cdn.link(data)}
        if kind != "buckets":
            headers |= {"X-Linked-Etag": f'"{_sha256(data)}"', "X-Repo-Commit": head}
        return Response(302, b"Found", headers)

    def _tree(self, request, files, path, kind):
        # A bucket is listed by a prefix, not by a folder.
        prefix = path if kind == "buckets" or not path else path + "/"
        recursive = request.query.get("recursive", "").lower() in ("true", "1")
        rows = {}
        for name, data in sorted(files.items()):
            if not name.startswith(prefix):
                continue
            if not recursive and (cut := name.find("/", len(prefix))) > 0:
                rows[name[:cut]] = {"type": "directory", "path": name[:cut], "oid": "0" * 40}
                continue
            row = rows[name] = {"type": "file", "path": name, "size": len(data), "oid": _git_id(data)}
            if len(data) >= LARGE_BYTES or kind == "buckets":
                row |= {"oid": "1" * 40, "xetHash": _xet_hash(data)}
                row["lfs"] = {"oid": _sha256(data), "size": len(data), "pointerSize": 130}
        if path and not rows and kind != "buckets":
            return _missing("EntryNotFound")
        start = int(request.query.get("cursor", 0))
        onward = f"{self.url}{request.target.partition('?')[0]}?recursive={recursive}&cursor={start + PAGE}"
        more = {"Link": f'<{onward}>; rel="next"'} if start + PAGE < len(rows) else {}
        return _json(list(rows.values())[start : start + PAGE], more)

    def _commit(self, request, kind, repo, branch):
        changes = {}
        for line in map(json.loads, request.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header" and value.get("parentCommit") not in (None, self.heads[kind, repo, branch]):
                return Response(412, b"{}")
            if key == "deletedFile" and value["path"] not in self.revisions[kind, repo, branch]:
                return _missing("EntryNotFound")
            if key in ("file", "deletedFile"):
                changes[value["path"]] = base64.b64decode(value["content"]) if key == "file" else None
        commit = self.commit(repo, changes, kind, branch)
        return _json({"commitUrl": f"{self.url}/{kind}/{quote(repo)}/commit/{commit}", "commitOid": commit})
