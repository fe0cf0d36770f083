"""Reads a function's signature once, so that each call only looks its arguments up."""

import dis
import inspect
import sys
import typing
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from inspect import Parameter
from typing import Any

from semel._signatures import signature_of
from semel._values import basic_rule, payload
from semel._values.annotations import Annotation, globals_of
from semel._values.fingerprints import Fingerprints
from semel.errors import InvalidArgumentError
from semel.fingerprint import FingerprintError, canonical_value, parse_pointers

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Values(dict[str, Any]):
    """Every parameter's value in one call, defaults included."""

    omitted: Collection[str] = ()
    """The parameters that the caller left out."""


class Arguments:
    """Reads a call's key, scope and payload from a protected function's arguments."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._signature = signature_of(function)
        self.parameters = self._signature.parameters
        self._names = tuple(self.parameters)
        all_ = self.parameters.values()
        self._all_positional = all(parameter.kind in _POSITIONAL for parameter in all_)
        self._keywords = next((p.name for p in all_ if p.kind is Parameter.VAR_KEYWORD), None)
        self.receiver = self._names[0] if self._names[:1] in (("self",), ("cls",)) else None

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Values:
        if self._all_positional and not kwargs and len(args) == len(self._names):
            return Values(zip(self._names, args))  # noqa: B905 - `strict` costs, on every call.
        bound = self._signature.bind(*args, **kwargs)
        omitted = self.parameters.keys() - bound.arguments.keys()
        bound.apply_defaults()
        values = Values(bound.arguments)
        values.omitted = omitted
        return values

    def selector(self, option: str, function: Callable[..., Any]) -> Callable[[Values], Any]:
        """Adapts a callback such as `key=` to take a call's `Values`.

        The callback either names the parameters that it wants, or takes them all.
        """
        if not callable(function):
            raise TypeError(f"{option}= must be a function of the call's arguments")
        try:
            signature = signature_of(function)
        except ValueError:  # A builtin, such as str or an itemgetter.
            return self._with_all(function)
        own = signature.parameters.values()
        if (wanted := self._named_by(signature)) is not None:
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

    def _named_by(self, callback: inspect.Signature) -> list[Parameter] | None:
        """The parameters that a callback asks for by name, or None if it takes them in order."""
        own = callback.parameters.values()
        wanted = [p for p in own if p.name in self.parameters or p.default is Parameter.empty]
        by_name = all(p.name in self.parameters and p.kind not in _VARIADIC for p in wanted)
        return wanted if by_name else None

    @property
    def is_method(self) -> bool:
        """Whether `self` is an instance of the user's class, and not, say, a bound Celery task."""
        enclosing = getattr(self._function, "__qualname__", "").rpartition(".")[0]
        return self.receiver == "self" and bool(enclosing) and not enclosing.endswith("<locals>")

    def reads_self(self, callback: object) -> bool:
        """Whether a callback such as `scope=` can depend on the method's instance."""
        if not callable(callback):
            return False
        try:
            signature = signature_of(callback)
        except ValueError:  # A builtin is given every argument.
            return True
        if self._named_by(signature) is None:
            name = next(iter(signature.parameters))
        elif (name := "self") not in signature.parameters:
            return False
        # `lambda self, order: order.id` is given the instance, and makes no use of it.
        return not inspect.isfunction(plain := inspect.unwrap(callback)) or any(
            name in (step.argval if isinstance(step.argval, tuple) else (step.argval,))
            for step in dis.get_instructions(plain)
            if step.opcode in dis.haslocal or step.opcode in dis.hasfree
        )

    def _with_all(self, function: Callable[..., Any]) -> Callable[[Values], Any]:
        if self._all_positional:
            return lambda values: function(*values.values())

        def call(values: Values) -> Any:
            bound = inspect.BoundArguments(self._signature, values)
            return function(*bound.args, **bound.kwargs)

        return call

    def identifier(
        self, ignore: Sequence[str] = (), select: Callable[..., Any] | None = None
    ) -> Callable[[Values], Fingerprints]:
        """Returns a function that fingerprints a call, by `payload=` or by its arguments.

        The arguments in `ignore` are left out.
        """
        if select is not None:
            selected, annotation = self.selector("payload", select), Annotation.of_result(select)
            return lambda values: payload.identify("payload", selected(values), (), annotation)
        pointers = self._pointers(ignore)
        skipped = {*ignore, self.receiver}
        keywords = None if self._keywords in skipped else self._keywords
        keyword_annotation = Annotation.of_parameter(self._function, self._keywords or "")
        kept = [
            (
                name,
                f"argument {name!r}",
                basic_rule.Default(parameter),
                Annotation.of_parameter(self._function, name),
            )
            for name, parameter in self.parameters.items()
            if name not in skipped and name != self._keywords
        ]

        def identify(values: Values) -> Fingerprints:
            basic, strict = {}, {}
            alike = True
            for name, label, default, annotation in kept:
                value = values[name]
                if default.required and type(value) in basic_rule.AS_THEY_ARE:
                    basic[name] = strict[name] = value
                elif value is not default.value:
                    data, strict[name] = payload.forms(label, value, annotation)
                    if default.equals(data):
                        alike = False
                    else:
                        basic[name] = data
                        alike = alike and data is strict[name]
                elif name not in values.omitted:
                    # A default that is not data, such as a sentinel, may be passed on.
                    with suppress(InvalidArgumentError, FingerprintError):
                        passed = payload.forms(label, value, annotation)[1]
                        canonical_value(passed)
                        strict[name] = passed
                        alike = False
            if keywords is not None:
                for name, value in values[keywords].items():
                    if name not in skipped:
                        member = f"**{name}" if name in self.parameters else name
                        basic[member], strict[member] = payload.forms(
                            f"argument {name!r}", value, keyword_annotation
                        )
                        alike = alike and basic[member] is strict[member]
            return payload.digests("the arguments", basic, basic if alike else strict, pointers)

        return identify

    def _pointers(self, ignore: Sequence[str]) -> list[str]:
        """The JSON Pointers for those of `ignore` that lead inside an argument."""
        pointers = []
        for path in ignore:
            if not isinstance(path, str):
                raise TypeError("ignore= must list parameters, or dotted paths inside them")
            parts = path.split(".")
            if parts[0] not in self.parameters and self._keywords is None:
                raise TypeError(f"ignore= names {parts[0]!r}, which is not a parameter")
            if len(parts) > 1:
                pointers.append(
                    "".join("/" + p.replace("~", "~0").replace("/", "~1") for p in parts)
                )
        try:
            parse_pointers(pointers)
        except FingerprintError as error:
            raise TypeError(f"ignore= {error.problem}") from None
        return pointers


def caller_names() -> dict[str, Any]:
    """The local variables of the code that called Semel, for resolving annotations."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("semel."):
        frame = frame.f_back
    return {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)


def return_annotation(function: Callable[..., Any], names: dict[str, Any]) -> Any:
    """Resolves the return annotation alone. Raises NameError if it names something undefined."""
    annotation = signature_of(function).return_annotation
    if annotation is inspect.Signature.empty:
        return Any

    def holder() -> None: ...

    holder.__annotations__ = {"return": annotation}
    return typing.get_type_hints(holder, globals_of(function), names, include_extras=True)["return"]
