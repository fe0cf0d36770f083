"""Several regions: agreeing on who decides a namespace, and forwarding to its home."""

from semel_server.rpc.regions.regions import Regions

__all__ = ["Regions"]
