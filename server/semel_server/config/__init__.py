"""The server's settings."""

from semel_server.config.load import load
from semel_server.config.model import Config

__all__ = ["Config", "load"]
