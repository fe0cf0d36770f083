"""Signing in with a token, and out."""

import re

from starlette.responses import Response

from semel import errors
from semel_server.console.visit import Visit

# A browser reads "//host" and "/\host" as another site.
_OWN_ADDRESS = re.compile(r"/[a-z/-]*(\?[!-~]*)?")
# gRPC would refuse a much longer one in a way that looks like an outage.
_LONGEST_TOKEN = 4096
_ENDINGS = {
    "token": "The server no longer accepts your token.",
    "form": "Your session had ended, so nothing was changed.",
}


async def sign_in(visit: Visit) -> Response:
    wanted = visit["next"]
    if not _OWN_ADDRESS.fullmatch(wanted) or wanted.startswith("//"):
        wanted = "/"
    if not visit.posted:
        return visit.render("sign_in.html", next=wanted, error=_ENDINGS.get(visit["ended"], ""))
    # As copied from a header, or from a line that sets the variable.
    token = re.sub(r"(?i)^(bearer\s+|(export\s+)?semel_token=)", "", visit["token"].strip())
    token = token.strip("'\"")
    try:
        if len(token) > _LONGEST_TOKEN:
            raise errors.InvalidArgumentError("too long")
        await visit.site.admin.with_token(token).namespaces()
    except (errors.AuthError, errors.InvalidArgumentError) as refusal:
        error = "The server does not know that token. Check that you copied all of it."
        if refusal.reason == "PERMISSION_DENIED":
            error = "That token is a service's. The console needs the support or the admin role."
        return visit.render("sign_in.html", 403, next=wanted, error=error)
    visit.site.sessions.end(visit.session)
    visit.session = visit.site.sessions.sign_in(token)
    return visit.redirect(wanted)


async def sign_out(visit: Visit) -> Response:
    visit.site.sessions.end(visit.session)
    return visit.redirect("/sign-in")
