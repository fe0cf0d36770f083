"""The values that `semel reconcile` and the gateway's reconcilers are given."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr
from yarl import URL

from semel_server.config.model import Address, Lowered, Name
from semel_server.gateway.setting_types import Seconds, Text, Timeout

NO_SECRET = (
    "set SEMEL_RECONCILE_SECRET. It is sent as a bearer token, so that the endpoint can refuse "
    "anyone else"
)


def _url(text: str) -> str:
    """Validate an endpoint's URL. The error never quotes it, since it may hold a password."""
    try:
        url = URL(text)
        usable = url.scheme in ("http", "https") and url.host and url.port
    except ValueError:
        usable = False
    if not usable or url.user is not None or url.password is not None:
        raise ValueError("must be a URL with no password, such as http://127.0.0.1:3000/reconcile")
    return text


def _secret(given: SecretStr) -> SecretStr:
    text = given.get_secret_value().strip()
    if not (text and text.isascii() and text.isprintable()):
        raise ValueError("must be printable ASCII")
    return SecretStr(text)


ReconcileUrl = Annotated[str, AfterValidator(_url)]
Secret = Annotated[SecretStr, AfterValidator(_secret)]


class ReconcileSettings(BaseModel):
    """The settings of `semel reconcile`."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, str_strip_whitespace=True, hide_input_in_errors=True
    )

    operation: Text
    url: ReconcileUrl
    reconcile_secret: Secret | None = None
    reconciler_token: Secret | None = None
    older_than: Seconds = 300.0
    interval: Timeout = 10.0
    timeout: Timeout = 30.0
    concurrency: Annotated[int, Field(ge=1, le=1000)] = 20
    once: bool = False
    address: Text | None = None
    namespace: Name | None = None
    ops_listen: Address | None = None
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Lowered] = "info"
