"""The drivers that are written in Python. The others are beside their clients."""
