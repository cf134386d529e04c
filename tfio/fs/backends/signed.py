"""Signed URLs: which part of a query grants access, and which part names the object."""

from __future__ import annotations

from urllib.parse import unquote

_V4 = ("algorithm", "credential", "date", "expires", "signedheaders", "signature", "security-token")
_AZURE = "sig sv se st sp sr spr sip si ss srt sdd ses skoid sktid skt ske sks skv saoid suoid scid"

# Each scheme: the parameters by which it is known, and all of its parameters. Names such as `st` and
# `expires` mean other things elsewhere, so they are dropped only beside the former.
_SCHEMES = [
    ({"x-amz-signature"}, {f"x-amz-{name}" for name in _V4}),
    ({"x-goog-signature"}, {f"x-goog-{name}" for name in _V4}),
    ({"signature", "awsaccesskeyid"}, {"signature", "awsaccesskeyid", "expires", "x-amz-security-token"}),
    ({"signature", "googleaccessid"}, {"signature", "googleaccessid", "expires"}),
    ({"signature", "key-pair-id"}, {"signature", "key-pair-id", "expires", "policy"}),
    ({"sig", "sv"}, set(_AZURE.split())),
]


def without_signature(query: str) -> str:
    """The query without the parameters of S3, GCS and Azure signatures. The rest keeps its spelling."""
    fields = [(unquote(field.partition("=")[0]).lower(), field) for field in query.split("&")]
    names = {name for name, _ in fields}
    dropped = {name for marks, parameters in _SCHEMES if marks <= names for name in parameters}
    return "&".join(field for name, field in fields if name not in dropped)
