"""TensorFlow's `checkpoint` state file: a text protobuf that names a folder's checkpoints."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field

from google.protobuf import text_format

from tfio.checkpoint.formats.diagnosis import HEAD_BYTES, impostor
from tfio.checkpoint.protos import declare
from tfio.errors import DataLossError

STATE_NAME = "checkpoint"
MAX_STATE_BYTES = 16 << 20

_Message = declare(
    {
        "CheckpointState": {
            "model_checkpoint_path": (1, "string"),
            "all_model_checkpoint_paths": (2, "repeated string"),
            "all_model_checkpoint_timestamps": (3, "repeated double"),
            "last_preserved_timestamp": (4, "double"),
        }
    }
)["CheckpointState"]


@dataclass
class State:
    """Paths are prefixes as they were written: relative to the folder, or absolute and perhaps stale."""

    model_checkpoint_path: str
    """The latest."""
    all_model_checkpoint_paths: list[str] = field(default_factory=list)
    all_model_checkpoint_timestamps: list[float] = field(default_factory=list)
    """One for each path, or none at all."""
    last_preserved_timestamp: float = 0.0

    def encode(self) -> bytes:
        return text_format.MessageToString(_Message(**asdict(self))).encode()


def parse_state(data: bytes, label: str) -> State:
    try:
        found = text_format.Parse(data.decode("utf-8-sig"), _Message(), allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        cause = impostor(data[:HEAD_BYTES]) or str(error)[:200]
        raise DataLossError(f"{label}: not a TensorFlow checkpoint state file: {cause}") from None
    if not found.model_checkpoint_path:
        raise DataLossError(f"{label}: this TensorFlow checkpoint state file names no checkpoint")
    return State(
        found.model_checkpoint_path,
        list(found.all_model_checkpoint_paths),
        list(found.all_model_checkpoint_timestamps),
        found.last_preserved_timestamp,
    )
