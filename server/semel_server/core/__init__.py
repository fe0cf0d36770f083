"""The record, the commands and the rules. Nothing here does I/O."""
