"""What every Semel client must do, as data, and a runner. README.md has the protocol."""
