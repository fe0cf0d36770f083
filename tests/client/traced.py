class ObjectProxy:
    """What a tracer puts around a connection."""

    def __init__(self, wrapped):
        self.__wrapped__ = wrapped

    def __getattr__(self, name):
        return getattr(self.__wrapped__, name)

    def __enter__(self):
        self.__wrapped__.__enter__()
        return self

    def __exit__(self, *exception):
        return self.__wrapped__.__exit__(*exception)
