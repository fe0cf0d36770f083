"""Several regions: agreeing on who decides a namespace, and forwarding to its home."""

from semel_server.service.regions.regions import Regions

__all__ = ["Regions"]
