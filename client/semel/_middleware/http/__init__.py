"""HTTP's rules, which import no framework, and what joins them to ASGI, WSGI and Django."""

try:
    import brotli  # type: ignore[import-untyped]  # noqa: F401
    import http_sf  # noqa: F401
    import python_multipart  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("Semel's HTTP middleware needs the extra `http`.")
    raise
