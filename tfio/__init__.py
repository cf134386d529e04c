"""Object storage that reads like a local disk: a shared block cache, datasets and checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tfio.errors import ConfigError, DataLossError, FileChangedError

if TYPE_CHECKING:
    from tfio.checkpoint.manager import CheckpointManager
    from tfio.checkpoint.reader import open_checkpoint
    from tfio.config import Config
    from tfio.data.dataset import Dataset
    from tfio.data.features import FixedLen, Ragged, VarLen
    from tfio.data.formats.csv import Csv
    from tfio.data.formats.files import Files
    from tfio.data.formats.jsonl import JsonLines
    from tfio.data.formats.lines import Lines
    from tfio.data.formats.tfrecord import TFRecord
    from tfio.data.formats.tokens import Tokens
    from tfio.data.mixing import mix
    from tfio.data.records import RecordWriter, read_records
    from tfio.fs.api import filesystem, open
    from tfio.fs.caches import get_cache
    from tfio.fs.local_copy import local_path

__version__ = "0.1.0"
__all__ = [
    "CheckpointManager",
    "Config",
    "ConfigError",
    "Csv",
    "DataLossError",
    "Dataset",
    "FileChangedError",
    "Files",
    "FixedLen",
    "JsonLines",
    "Lines",
    "Ragged",
    "RecordWriter",
    "TFRecord",
    "Tokens",
    "VarLen",
    "filesystem",
    "get_cache",
    "local_path",
    "mix",
    "open",
    "open_checkpoint",
    "read_records",
]

# Names load on first use, so that importing tfio loads no heavy library.
_HOMES = {
    "CheckpointManager": "checkpoint.manager",
    "Config": "config",
    "Csv": "data.formats.csv",
    "Dataset": "data.dataset",
    "Files": "data.formats.files",
    "FixedLen": "data.features",
    "JsonLines": "data.formats.jsonl",
    "Lines": "data.formats.lines",
    "Ragged": "data.features",
    "RecordWriter": "data.records",
    "TFRecord": "data.formats.tfrecord",
    "Tokens": "data.formats.tokens",
    "VarLen": "data.features",
    "filesystem": "fs.api",
    "get_cache": "fs.caches",
    "local_path": "fs.local_copy",
    "mix": "data.mixing",
    "open": "fs.api",
    "open_checkpoint": "checkpoint.reader",
    "read_records": "data.records",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("gfile", "metrics"):
            return import_module(f"tfio.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'tfio' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"tfio.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
