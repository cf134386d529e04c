"""tfio's own errors. Each takes one message, so it survives pickling and a DataLoader's re-raising."""

from importlib import import_module
from types import ModuleType


class FileChangedError(OSError):
    """A file was replaced while it was being read, and the version that was opened is gone."""


class DataLossError(OSError):
    """A file is damaged, cut short, or not in the format that it should be."""


class ConfigError(ValueError):
    """A setting has an unknown name or a bad value."""


def require(module: str, purpose: str, *, extra: str | None = None) -> ModuleType:
    """Imports an optional dependency, or says how to get it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        remedy = (
            f"install tfio with its '{extra}' extra, tfio[{extra}]" if extra else f"pip install {package}"
        )
        raise ImportError(f"{purpose} needs {package}: {remedy}") from None
