"""Reads a function's signature once, so that each call only looks its arguments up."""

import inspect
import sys
import typing
from collections.abc import Callable, Sequence
from contextlib import suppress
from inspect import Parameter
from typing import Any

from semel._values import payload

Values = dict[str, Any]
"""Every parameter's value in one call, defaults included."""

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NO_DEFAULT = object()


class Arguments:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._signature = inspect.signature(function)
        self.parameters = self._signature.parameters
        self._names = tuple(self.parameters)
        all_ = self.parameters.values()
        self._all_positional = all(parameter.kind in _POSITIONAL for parameter in all_)
        self._keywords = next((p.name for p in all_ if p.kind is Parameter.VAR_KEYWORD), None)
        self.receiver = self._names[0] if self._names[:1] in (("self",), ("cls",)) else None

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Values:
        if self._all_positional and not kwargs and len(args) == len(self._names):
            return dict(zip(self._names, args, strict=True))
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def selector(self, option: str, function: Callable[..., Any]) -> Callable[[Values], Any]:
        """Adapts a callback such as `key=`. It names the parameters it wants, or takes them all."""
        if not callable(function):
            raise TypeError(f"{option}= must be a function of the call's arguments")
        try:
            signature = inspect.signature(function)
        except ValueError:  # A builtin, such as str or an itemgetter.
            return self._with_all(function)
        own = signature.parameters.values()
        wanted = [p for p in own if p.name in self.parameters or p.default is Parameter.empty]
        if all(p.name in self.parameters and p.kind not in _VARIADIC for p in wanted):
            first = [p.name for p in wanted if p.kind is Parameter.POSITIONAL_ONLY]
            rest = [p.name for p in wanted if p.kind is not Parameter.POSITIONAL_ONLY]
            if len(wanted) == 1 and wanted[0].kind in _POSITIONAL and wanted[0] is next(iter(own)):
                name = wanted[0].name
                return lambda values: function(values[name])
            if wanted or not own:
                return lambda values: function(
                    *[values[name] for name in first], **{name: values[name] for name in rest}
                )
        mine = self.parameters.values()
        # From here on arguments go by position, so a name out of its place would get another's.
        for position, parameter in enumerate(own):
            name = parameter.name
            known = parameter.kind in _POSITIONAL and name in self.parameters
            if known and self._names.index(name) != position:
                raise TypeError(
                    f"{option}= takes the arguments in order, and {name!r} is out of place: "
                    f"name only the parameters that it needs, as in `lambda {name}: ...`"
                )
            # As in `lambda tenant=tenant: ...`, whose default an argument would replace.
            optional = parameter.kind in _POSITIONAL and parameter.default is not Parameter.empty
            if optional and not known and position < len(self._names):
                raise TypeError(
                    f"{option}= would get the argument {self._names[position]!r} as {name!r}: "
                    "name only parameters of the function, and give a constant as it is"
                )
        try:
            signature.bind(
                *[None for p in mine if p.kind in _POSITIONAL],
                **{p.name: None for p in mine if p.kind is Parameter.KEYWORD_ONLY},
            )
        except TypeError:
            raise TypeError(
                f"{option}= must name some of the function's parameters "
                f"({', '.join(self._names)}), or accept them all"
            ) from None
        return self._with_all(function)

    def _with_all(self, function: Callable[..., Any]) -> Callable[[Values], Any]:
        if self._all_positional:
            return lambda values: function(*values.values())

        def call(values: Values) -> Any:
            bound = inspect.BoundArguments(self._signature, values)
            return function(*bound.args, **bound.kwargs)

        return call

    def fingerprinter(self, ignore: Sequence[str]) -> Callable[[Values], str]:
        """The payload is each argument that is not its default, by name, less `ignore`."""
        pointers = []
        for path in ignore:
            parts = path.split(".")
            if parts[0] not in self.parameters and self._keywords is None:
                raise TypeError(f"ignore= names {parts[0]!r}, which is not a parameter")
            if len(parts) > 1:
                pointers.append(
                    "".join("/" + p.replace("~", "~0").replace("/", "~1") for p in parts)
                )
        skipped = {*ignore, self.receiver}
        keywords = None if self._keywords in skipped else self._keywords
        kept = [
            (name, f"argument {name!r}", *_defaults(parameter))
            for name, parameter in self.parameters.items()
            if name not in skipped and name != self._keywords
        ]

        def fingerprint(values: Values) -> str:
            data = {}
            for name, label, default, plain_default in kept:
                value = values[name]
                if value is not default:
                    plain = payload.named_plain(label, value)
                    if plain != plain_default or (type(plain) is bool) != (
                        type(plain_default) is bool
                    ):
                        data[name] = plain
            if keywords is not None:
                for name, value in values[keywords].items():
                    if name not in skipped:
                        member = f"**{name}" if name in self.parameters else name
                        data[member] = payload.named_plain(f"argument {name!r}", value)
            return payload.fingerprint_plain("the arguments", data, pointers)

        return fingerprint


def _defaults(parameter: Parameter) -> tuple[Any, Any]:
    """A parameter's default as given and as JSON data."""
    default = () if parameter.kind is Parameter.VAR_POSITIONAL else parameter.default
    if default is Parameter.empty:
        return _NO_DEFAULT, _NO_DEFAULT
    with suppress(TypeError, ValueError):
        return default, payload.plain(default)
    return default, _NO_DEFAULT


def caller_names() -> dict[str, Any]:
    """The local names of the code that called into Semel, where an annotation may look."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)


def return_annotation(function: Callable[..., Any], names: dict[str, Any]) -> Any:
    """Resolves the return annotation alone. Raises NameError if it names something undefined."""
    annotation = inspect.signature(function).return_annotation
    if annotation is inspect.Signature.empty:
        return Any

    def holder() -> None: ...

    holder.__annotations__ = {"return": annotation}
    inner = inspect.unwrap(getattr(function, "func", function))
    module = getattr(inner, "__globals__", {})
    return typing.get_type_hints(holder, module, names, include_extras=True)["return"]
