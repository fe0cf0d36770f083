"""Semel's promises under faults, overload and a long load."""
