"""Python values as fingerprints, stored results and derived names."""
