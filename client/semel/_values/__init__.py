"""Turns Python values into fingerprints, stored results and derived keys."""
