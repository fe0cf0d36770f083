"""Gets operations to a server and their answers back, across threads, loops and fork."""
