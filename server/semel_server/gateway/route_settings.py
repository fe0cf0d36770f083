"""The settings that a route may have, and the combinations of them that are refused."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from pydantic import AfterValidator, BaseModel, ByteSize, ConfigDict, Field

from semel._for_server.http import classifier
from semel_server.config.model import Lowered
from semel_server.core.limits import MIB
from semel_server.gateway.grpc.settings import check_for_grpc
from semel_server.gateway.labels import LabelTable
from semel_server.gateway.reconciling.settings import ReconcileUrl
from semel_server.gateway.setting_types import Commas, Seconds, Text, Timeout, Token

# What a request's route is called when no [routes.NAME] matches. No table can have this name.
OTHER = "*"

_VARIABLE = re.compile(r"\{\w+\}|:\w+")


def _path_expression(path: str) -> str:
    segments = [segment for segment in path.split("/") if segment]
    rest = "(/.*)?" if segments[-1:] == ["*"] else ""
    expression = ""
    for segment in segments[:-1] if rest else segments:
        if _VARIABLE.fullmatch(segment):
            expression += "/[^/]+"
        elif re.search(r"[*?{}<>()\[\]^$#]", segment):
            raise ValueError("may have {name} for one whole segment, and end in /* for any rest")
        else:
            expression += "/" + re.escape(unquote(segment))
    return expression + rest


def _path(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError('must start with "/"')
    _path_expression(path)
    return path


def _labels(table: dict[str, str]) -> dict[str, str]:
    LabelTable(table)
    return table


class ProtectionSettings(BaseModel):
    """The settings for how requests are protected.

    Those at the top of the file are the defaults for every route.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, str_strip_whitespace=True, hide_input_in_errors=True
    )

    protect: bool = True
    observe: bool = False
    operation: Text | None = None
    on_unknown: Annotated[Literal["retry", "hold"] | None, Lowered] = None
    methods: Annotated[list[Token], Commas, Field(min_length=1)] | None = None
    required: bool = False
    public: bool = False
    guests: bool = False
    single_tenant: bool = False
    key_header: Token | None = None
    key: Text | list[Text] | None = None
    key_only: bool = False
    ignore_fields: Annotated[list[str], Commas] = []
    compare_headers: Annotated[list[Token], Commas] = []
    ignore_headers: Annotated[list[Token], Commas] = []
    classify: Any = None
    wait: Seconds = 0.0
    lease: Seconds | None = None
    retention: Seconds | None = None
    challenge: Text | None = None
    max_body: Annotated[ByteSize, Field(gt=0)] = ByteSize(MIB)
    upstream_timeout: Timeout = 60.0
    upstream_deadline: Timeout = 900.0
    labels: Annotated[dict[str, str], AfterValidator(_labels)] = {}
    reconcile_url: ReconcileUrl | None = None
    reconcile_older_than: Seconds = 300.0


class RouteSettings(ProtectionSettings):
    path: Annotated[str, AfterValidator(_path)]

    @property
    def expression(self) -> str:
        """A regular expression for the decoded paths that match."""
        return f"(?s){_path_expression(self.path)}/?"

    @property
    def path_varies(self) -> bool:
        return any(s == "*" or _VARIABLE.fullmatch(s) for s in self.path.split("/"))


def check_routes(
    top: ProtectionSettings, routes: Mapping[str, ProtectionSettings], *, is_grpc: bool
) -> None:
    """Raise ValueError for a route that would be unsafe. `top` serves all other requests."""
    every = {f"routes.{name}.": it for name, it in routes.items()}
    for where, it in ({"": top} | every).items():
        try:
            if is_grpc:
                check_for_grpc(it)
            elif it.classify is not None:
                classifier(it.classify)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{where}{error}") from None
    protected = {where: it for where, it in ({"": top} | every).items() if it.protect}
    if not protected:
        raise ValueError("protect: false everywhere, so set it to true in some [routes.NAME]")
    operations = [it.operation for it in protected.values()]
    reconciling: dict[str | None, object] = {}
    for where, it in protected.items():
        how = it.reconcile_url, it.reconcile_older_than
        if reconciling.setdefault(it.operation, how) != how:
            raise ValueError(
                f"{where}operation: a reconciler asks about all of an operation's keys, so a route"
                " with another reconcile_url or reconcile_older_than needs one of its own"
            )
        if it.operation is None:
            raise ValueError(f"{where}operation: must be set, to a name for this service")
        if it.on_unknown is None:
            raise ValueError(
                f'{where}on_unknown: must be "retry" if a request that may have taken effect is'
                ' safe to run again, and "hold" if it is not'
            )
        if it.key_header and it.key:
            raise ValueError(f"{where}key_header and key exclude each other")
        if top.single_tenant and not it.single_tenant:
            raise ValueError(f"{where}single_tenant: nothing else names an account")
        if it.key_only and it is top:
            raise ValueError(
                "key_only: belongs in a [routes.NAME] with the webhook's path, or any other"
                " path's 2xx could take an event's key"
            )
        if it.key_only and operations.count(it.operation) > 1:
            raise ValueError(
                f"{where}operation: a route that compares only the key needs one of its own,"
                " or another route's key would replay here"
            )
