"""HTTP's rules, which import no framework, and what joins them to ASGI, WSGI and Django."""

try:
    from semel._middleware.http import codings, fingerprints, request  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("Semel's HTTP middleware needs the extra `http`.")
    raise
