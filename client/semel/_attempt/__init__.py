"""One attempt at an operation, from its Claim to its ending. Every helper runs on this."""
