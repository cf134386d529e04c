"""Settings: from code, then `TFIO_*` variables, then the project's file, the user's file and the defaults."""

from tfio.config.resolved import Config, ConfigLike, as_config, default_config
from tfio.config.settings import CacheSettings, FetchSettings, UrlSettings

__all__ = [
    "CacheSettings",
    "Config",
    "ConfigLike",
    "FetchSettings",
    "UrlSettings",
    "as_config",
    "default_config",
]
