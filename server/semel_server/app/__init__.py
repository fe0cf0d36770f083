"""Puts a server together: start-up, routing, the ops port and `doctor`."""
