"""A whole deployment in one thread, on virtual time. One seed decides and repeats everything."""
