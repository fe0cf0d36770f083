"""The rules for HTTP requests and responses. They import no framework."""

try:
    from semel._middleware.http import codings, fingerprints, request  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("Semel's HTTP middleware needs the extra `http`.")
    raise
