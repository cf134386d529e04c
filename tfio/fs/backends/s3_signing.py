"""AWS Signature Version 4 for S3. botocore's signer takes about half of the CPU time of a small request."""

from __future__ import annotations

import functools
import hashlib
import hmac
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

_EMPTY_BODY = hashlib.sha256().hexdigest()


@functools.lru_cache(16)
def _signing_key(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key


def signed_headers(
    method: str, url: str, headers: Mapping[str, str], credentials: Any, region: str, *, has_body: bool
) -> dict[str, str]:
    """The headers to send. `url` is escaped already, and a body is left unsigned."""
    _, host, path, query, _ = urlsplit(url)
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    body = "UNSIGNED-PAYLOAD" if has_body else _EMPTY_BODY
    sent = {name.lower(): value for name, value in headers.items()}
    sent |= {"host": host, "x-amz-date": now, "x-amz-content-sha256": body}
    if credentials.token:
        sent["x-amz-security-token"] = credentials.token
    names = sorted(sent.keys() - {"user-agent", "expect"})  # Proxies may change these two.
    fields = "".join(f"{name}:{' '.join(sent[name].split())}\n" for name in names)
    pairs = sorted(pair.partition("=")[::2] for pair in query.split("&") if pair)
    request = "\n".join([method, path, "&".join(map("=".join, pairs)), fields, ";".join(names), body])
    scope = f"{now[:8]}/{region}/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    # `hmac.digest` would give up the interpreter lock, and getting it back costs more than the hash.
    signature = hmac.new(_signing_key(credentials.secret_key, scope), text.encode(), "sha256").hexdigest()
    sent["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={credentials.access_key}/{scope}, "
        f"SignedHeaders={';'.join(names)}, Signature={signature}"
    )
    return sent
