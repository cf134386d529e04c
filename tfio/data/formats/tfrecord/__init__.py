"""The TFRecord format. Importing this package loads no kernel; making a `TFRecord` does."""

from tfio.data.formats.tfrecord.format import TFRecord
from tfio.data.formats.tfrecord.layout import looks_like
from tfio.data.formats.tfrecord.schema import infer_features

__all__ = ["TFRecord", "infer_features", "looks_like"]
