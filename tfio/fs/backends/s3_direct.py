"""Sends plain S3 object requests without botocore's machinery, which costs more than the transfer.

botocore still finds the credentials, endpoint and region: a bucket's route is copied from one of its requests
that succeeded. What is unusual (a proxy, a client certificate, another signature) or fails is left to s3fs.
"""

from __future__ import annotations

import http.client
import re
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies
from fsspec.asyn import sync

from tfio.fs.backends.s3_signing import signed_headers
from tfio.fs.backends.wire import Wire
from tfio_cache.keys import Bytes

_SCOPE = re.compile(r"AWS4-HMAC-SHA256 Credential=[^,]*/\d{8}/([^/]+)/s3/aws4_request,")
_TEACHERS = ("GetObject", "HeadObject", "ListObjectsV2", "PutObject", "CreateMultipartUpload")
_COPIED_HEADERS = {"user-agent", "x-amz-request-payer", "x-amz-expected-bucket-owner"}
_REST_SECONDS = 300.0
_CREDENTIAL_SECONDS = 30.0  # botocore renews credentials ten minutes or more before they expire.


class Route(NamedTuple):
    base: str
    """The URL of the bucket, to which a key is appended."""
    region: str | None
    """None for anonymous access."""
    headers: dict[str, str]


class DirectS3:
    """Belongs to one s3fs client, and so to one process. Safe across threads."""

    def __init__(self, fs: Any, connections: int) -> None:
        self._fs = fs
        self._client = client = fs.s3
        config = client.meta.config
        verify = getattr(client._endpoint.http_session, "_verify", True)
        self._wire = Wire(connections, config.read_timeout, verify and get_cert_path(verify))
        self._routes: dict[str, Route | None] = {}
        self._resting_until: dict[str, float] = {}
        self._credentials: tuple[Any, float] = (None, 0.0)
        if not config.client_cert and not config.proxies and "session" not in fs.storage_options:
            for operation in _TEACHERS:
                client.meta.events.register(f"before-send.s3.{operation}", self._note_request)
                client.meta.events.register(f"response-received.s3.{operation}", self._learn)

    def _note_request(self, request: Any, **_: Any) -> None:
        request.context["tfio_sent"] = (request.url, request.headers)

    def _learn(self, response_dict: dict[str, Any] | None, context: dict[str, Any], **_: Any) -> None:
        asked = context.get("input_params", {})
        if not response_dict or response_dict["status_code"] >= 300 or "tfio_sent" not in context:
            return
        bucket = asked.get("Bucket")
        if bucket not in self._routes and time.monotonic() >= self._resting_until.get(bucket, 0.0):
            url, headers = context["tfio_sent"]
            self._routes[bucket] = _route(url, headers, asked.get("Key", ""))

    def knows(self, bucket: str) -> bool:
        return self._routes.get(bucket) is not None

    def give_up(self, bucket: str) -> None:
        """Leaves a bucket to s3fs for a while, since that succeeded where a direct request was refused."""
        self._resting_until[bucket] = time.monotonic() + _REST_SECONDS
        self._routes.pop(bucket, None)

    def request(
        self,
        method: str,
        bucket: str,
        key: str,
        headers: Mapping[str, str],
        query: Mapping[str, str] | None = None,
        body: Bytes | None = None,
    ) -> AbstractContextManager[http.client.HTTPResponse]:
        """Raises one of `WIRE_ERRORS`, also if the bucket has no route."""
        route = self._routes.get(bucket)
        if route is None:
            raise ConnectionError("no direct route")
        url = route.base + _escaped(key) + (f"?{urlencode(query, quote_via=quote)}" if query else "")
        sent = {**route.headers, **headers}
        if route.region is not None:
            credentials = self._frozen_credentials()
            sent = signed_headers(method, url, sent, credentials, route.region, has_body=body is not None)
        return self._wire.request(method, url, sent, body)

    def _frozen_credentials(self) -> Any:
        credentials, until = self._credentials
        if time.monotonic() >= until:
            credentials = sync(self._fs.loop, self._client._get_credentials().get_frozen_credentials)
            self._credentials = (credentials, time.monotonic() + _CREDENTIAL_SECONDS)
        return credentials


def _escaped(key: str) -> str:
    return quote(key, safe="/~")


def _route(url: str, sent: Mapping[str, str | bytes], key: str) -> Route | None:
    headers = {name.lower(): v.decode() if isinstance(v, bytes) else v for name, v in sent.items()}
    scope = _SCOPE.match(headers.get("authorization", ""))
    address = urlsplit(url)._replace(query="").geturl()
    unusual = any("encryption-customer" in name for name in headers) or get_environ_proxies(url)
    if unusual or ("authorization" in headers and not scope) or not address.endswith(_escaped(key)):
        return None
    base = address.removesuffix(_escaped(key)).removesuffix("/") + "/"
    return Route(
        base, scope[1] if scope else None, {k: v for k, v in headers.items() if k in _COPIED_HEADERS}
    )
