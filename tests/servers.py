"""Starts real servers on loopback. Programs are looked for on PATH and in `.tools/bin`."""

import contextlib
import functools
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

TOOLS = Path(__file__).parent.parent / ".tools" / "bin"


def find_program(name):
    return shutil.which(name, path=os.pathsep.join([str(TOOLS), os.environ["PATH"], "/usr/sbin"]))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving(command, ready_url, env=None):
    """Runs a server until the block ends; it is ready once `ready_url` gives a status below 500."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "stdin": subprocess.DEVNULL}
    process = subprocess.Popen(command, env={**os.environ, **(env or {})}, **quiet)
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
