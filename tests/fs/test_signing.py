import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import ReadOnlyCredentials

from tfio.fs.backends.s3_signing import signed_headers


@pytest.mark.parametrize("token", [None, "a/session+token="])
@pytest.mark.parametrize(
    ("method", "url", "headers"),
    [
        (
            "GET",
            "https://b.s3.eu-west-1.amazonaws.com/a%20b/%C3%A4//../c",
            {"Range": "bytes=0-9", "If-Match": '"x"'},
        ),
        ("GET", "http://127.0.0.1:9000/b/?prefix=a%2Fb&list-type=2&delimiter=", {"user-agent": "tfio"}),
        ("PUT", "http://127.0.0.1:9000/b/k?uploadId=u&partNumber=1", {"x-amz-meta-a": " two  words "}),
    ],
)
def test_signatures_are_botocores(method, url, headers, token):
    credentials = ReadOnlyCredentials("key", "secret", token)
    sent = signed_headers(method, url, headers, credentials, "eu-west-1", has_body=method == "PUT")
    ours = sent.pop("authorization")
    assert sent.get("x-amz-security-token") == token
    request = AWSRequest(method, url, {name: value for name, value in sent.items() if name != "host"})
    request.context["timestamp"] = sent["x-amz-date"]
    signer = S3SigV4Auth(credentials, "s3", "eu-west-1")
    text = signer.string_to_sign(request, signer.canonical_request(request))
    signer._inject_signature_to_request(request, signer.signature(text, request))
    assert ours == request.headers["Authorization"]
