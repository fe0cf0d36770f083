"""The Semel server."""
