"""The run's times, in seconds. They are scaled down, and keep the order of the defaults."""

TIMEOUT = 1.5
RECORD_TIMEOUT = 4.0
LEASE = 4.0
UPSTREAM_TIMEOUT = 2.0
RECONCILE_AFTER = 4.0

OUTAGE = max(RECORD_TIMEOUT, LEASE) + 2
"""Long enough for a caller to stop waiting, and for its lease to lapse."""
