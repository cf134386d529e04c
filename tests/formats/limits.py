"""Input past each stated limit, at the limit's real value. As a script, reads it all under a memory cap."""

import gzip
import json
import lzma
import resource
import sys
import tarfile
import zlib
from pathlib import Path

import tfio
from tests.tfrecord.files import entry, field, framed, ints
from tfio.data.formats.tfrecord.layout import header

MIB = 1 << 20


def member(name, size=0, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo(name)
    info.size, info.type = size, kind
    return info.tobuf(tarfile.GNU_FORMAT)


def xz_that_asks_for_4_gib():
    data = bytearray(lzma.compress(b"text", preset=0))
    data[16] = 40  # The dictionary's size, in the first block's header.
    data[20:24] = zlib.crc32(data[12:20]).to_bytes(4, "little")
    return data


def cases():
    """A name, the file's start, its size if a hole follows, options, and the memory that it may take."""
    names = (entry(str(number), ints(1)) for number in range(65_537))
    long_names = (member("x", MIB, tarfile.GNUTYPE_LONGNAME) + bytes(MIB)) * 3
    nested = b'{"a": 1, "b": ' + b"[" * MIB + b"]" * MIB + b"}"
    npy = b"\x93NUMPY\x02\0\xff\xff\xff\xff"
    yield "long.tfrecord", header(2_000_000_001), 4 << 30, {}, 192
    yield "long.tfrecord.gz", gzip.compress(header(2_000_000_001)), None, {}, 192
    yield "claimed.tfrecord.gz", gzip.compress(header(1_999_999_999) + bytes(MIB)), None, {}, 192
    yield "names.tfrecord", framed(field(1, *names)), None, {}, 192
    yield "member.tar", member("0.a", (1 << 30) + 1), 4 << 30, {}, 192
    yield "member.tar.gz", gzip.compress(member("0.a", 1 << 60)), None, {}, 192
    yield "claimed.tar.gz", gzip.compress(member("0.a", 1 << 30) + bytes(3 * MIB)), None, {}, 192
    yield "sample.tar", member("0.a") + member("0.b", 1 << 30), 4 << 30, {}, 192
    yield "pax.tar", member("x", MIB + 1, tarfile.XHDTYPE), 4 << 30, {}, 192
    yield "headers.tar", long_names, 4 << 30, {}, 192
    yield "fields.tar", b"".join(member(f"0.{number}") for number in range(4097)), 4 << 30, {}, 192
    yield "nested.jsonl", nested, None, {}, 192
    yield "header.npy", npy, 8 << 30, {}, 192
    yield "window.txt.xz", xz_that_asks_for_4_gib(), None, {}, 192
    yield "window.txt.zst", b"\x28\xb5\x2f\xfd\x00\xa8\x01\0\0", None, {}, 192
    yield "many.bin", b"", (1 << 37) + 1, {"format": tfio.Tokens("uint8", 1), "partitions": 1}, 192
    yield "range-{0..99999999999..2}", b"", None, {}, 192
    yield "list-" + "{a,b}" * 24, b"", None, {}, 192
    yield "open-quote.csv.gz", gzip.compress(b'a,b\n1,2\n3,"' + b"4\n" * 50 * MIB, 1), None, {}, 640
    yield "endless.txt", b"a\n", 50 << 30, {}, 640


def outcomes(folder):
    tfio.TFRecord()
    for name, start, size, options, room_mib in cases():
        with open(folder / name, "wb") as file:
            file.write(start)
            file.truncate(size)
        # Beyond the address space that the libraries have taken already.
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + room_mib * MIB, resource.RLIM_INFINITY))
        try:
            yield name, f"read {len(list(tfio.Dataset(folder / name, **options)))}"
        except Exception as error:
            yield name, f"{type(error).__name__}: {error}"
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        (folder / name).unlink()


if __name__ == "__main__":
    print(json.dumps(dict(outcomes(Path(sys.argv[1])))))
