"""Encryption at rest, as a layer around any store and around the Redis front."""

from semel_server.stores.sealed.front import SealedFront
from semel_server.stores.sealed.keyring import Keyring
from semel_server.stores.sealed.store import sealed

__all__ = ["Keyring", "SealedFront", "sealed"]
