"""Signing in with a token, and out."""

import re

from starlette.responses import Response

from semel import errors
from semel_server.console.display import link, own_address
from semel_server.console.visit import Visit

# gRPC would refuse a much longer one in a way that looks like an outage.
_LONGEST_TOKEN = 4096
_ENDINGS = {
    "token": "The server no longer accepts your token.",
    "form": "Your session had ended, so nothing was changed.",
}
_REFUSALS = {
    "unknown": "The server does not know that token. Check that you copied all of it.",
    "role": "That token is a service's. The console needs the support or the admin role.",
}


async def sign_in(visit: Visit) -> Response:
    wanted = own_address(visit["next"])
    if not visit.posted:
        refusal = _REFUSALS.get(visit["refused"])
        error = refusal or _ENDINGS.get(visit["ended"], "")
        return visit.render("sign_in.html", 403 if refusal else 200, next=wanted, error=error)
    # As copied from a header, or from a line that sets the variable.
    token = re.sub(r"(?i)^(bearer\s+|(export\s+)?semel_token=)", "", visit["token"].strip())
    token = token.strip("'\"")
    try:
        if len(token) > _LONGEST_TOKEN:
            raise errors.InvalidArgumentError("too long")
        viewer = await visit.site.admin.with_token(token).namespaces()
    except (errors.AuthError, errors.InvalidArgumentError) as failure:
        refused = "role" if failure.reason == "PERMISSION_DENIED" else "unknown"
        return visit.redirect(link("/sign-in", next=wanted, refused=refused))
    if viewer.role not in ("support", "admin"):
        return visit.redirect(link("/sign-in", next=wanted, refused="role"))
    visit.site.sessions.end(visit.session)
    visit.session = visit.site.sessions.sign_in(token)
    return visit.redirect(wanted)


async def sign_out(visit: Visit) -> Response:
    visit.site.sessions.end(visit.session)
    return visit.redirect("/sign-in")
