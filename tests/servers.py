"""Starts real servers on loopback. Programs are looked for on PATH and in `.tools/bin`."""

import base64
import contextlib
import functools
import getpass
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from importlib.util import find_spec
from pathlib import Path

import pytest

TOOLS = Path(__file__).parent.parent / ".tools" / "bin"


def find_program(name):
    return shutil.which(name, path=os.pathsep.join([str(TOOLS), os.environ["PATH"], "/usr/sbin"]))


def need(name, found):
    """Skips the test if a server is not installed, or fails it where all of them should be."""
    if not found:
        if os.environ.get("TFIO_TEST_ALL_SERVERS"):
            pytest.fail(f"{name} is not installed; run .ci/install-servers")
        pytest.skip(f"{name} is not installed")
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving(command, ready_url, env=None, folder=None):
    """Runs a server until the block ends; it is ready once `ready_url` gives a status below 500.

    For a server that does not speak HTTP, give its port instead.
    """
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "stdin": subprocess.DEVNULL}
    process = subprocess.Popen(command, cwd=folder, env={**os.environ, **(env or {})}, **quiet)
    try:
        deadline = time.monotonic() + 90
        while not _answers(ready_url):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start")
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.05)
        yield process
    finally:
        process.terminate()
        try:
            process.wait(5)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _answers(url):
    try:
        if isinstance(url, int):
            socket.create_connection(("127.0.0.1", url), timeout=5).close()
            return True
        urllib.request.urlopen(url, timeout=5).close()
    except urllib.error.HTTPError as error:
        return error.code < 500
    except OSError:
        return False
    return True


@contextlib.contextmanager
def s3(folder):
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    if minio := find_program("minio"):
        env = {"MINIO_ROOT_USER": "tfio-test", "MINIO_ROOT_PASSWORD": "tfio-test"}
        env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        command = [
            minio,
            "server",
            "--address",
            f"127.0.0.1:{port}",
            "--certs-dir",
            folder / "certs",
            folder / "data",
        ]
        server = serving(command, f"{endpoint}/minio/health/cluster", env)
    elif os.environ.get("TFIO_TEST_ALL_SERVERS"):
        raise RuntimeError("MinIO is not installed")
    else:
        server = serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], endpoint)
    with server:
        yield endpoint


@functools.cache
def s3_client(endpoint):
    """A client that does not go through tfio."""
    import boto3

    return boto3.client("s3", endpoint_url=endpoint)


@contextlib.contextmanager
def gcs():
    need("gcp-storage-emulator", find_spec("gcp_storage_emulator"))
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "-H", "127.0.0.1", "--port", str(port)]
    with serving([*command, "--in-memory", "--quiet"], endpoint):
        yield endpoint


@contextlib.contextmanager
def azure(folder):
    """Gives the connection string."""
    azurite = need("Azurite", find_program("azurite-blob"))
    port = free_port()
    key = base64.b64encode(b"tfio-test").decode()
    endpoint = f"http://127.0.0.1:{port}/tfiotest"
    command = [azurite, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    with serving(command, endpoint, {"AZURITE_ACCOUNTS": f"tfiotest:{key}"}, folder):
        yield f"DefaultEndpointsProtocol=http;AccountName=tfiotest;AccountKey={key};BlobEndpoint={endpoint};"


@contextlib.contextmanager
def nginx(folder):
    """Serves `folder/root` with index pages. Below `/gzip/` it sends NAME.gz for NAME, below `/whole/` it
    ignores ranges, and below `/untagged/` it sends no ETag."""
    program = need("nginx", find_program("nginx"))
    port = free_port()
    root = folder / "root"
    root.mkdir()
    temporary = " ".join(
        f"{kind}_temp_path {folder}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}
        {f"user {getpass.getuser()};" if os.geteuid() == 0 else ""}
        http {{
            access_log {folder}/access.log; {temporary}
            default_type application/octet-stream; autoindex on;
            server {{
                listen 127.0.0.1:{port}; root {root};
                location /gzip/ {{ alias {root}/; gzip_static always; }}
                location /whole/ {{ alias {root}/; max_ranges 0; }}
                location /untagged/ {{ alias {root}/; etag off; }}
            }}
        }}""")
    endpoint = f"http://127.0.0.1:{port}"
    with serving([program, "-p", folder, "-e", "stderr", "-c", folder / "nginx.conf"], endpoint):
        yield endpoint


@contextlib.contextmanager
def sftp(folder):
    """Serves `folder/root`, and gives the port. The host's key is in `folder/key`."""
    import paramiko

    (folder / "root").mkdir()
    paramiko.ECDSAKey.generate().write_private_key_file(str(folder / "key"))
    port = free_port()
    program = Path(__file__).parent / "backends" / "sftp.py"
    with serving([sys.executable, "-P", program, folder / "root", folder / "key", str(port)], port):
        yield port
