"""What joins the HTTP rules to ASGI, WSGI, Django and FastAPI, and all that knows their insides."""
