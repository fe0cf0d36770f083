"""Clients in other languages, and the suite that every client must pass."""
