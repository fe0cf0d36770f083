"""Real applications take payments under faults. See docs/explanation/evidence.md."""
