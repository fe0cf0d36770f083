"""The adapters for ASGI, WSGI, Django, FastAPI and Celery, which rely on their internals."""
