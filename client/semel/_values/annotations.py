"""Reads type annotations, so that a fingerprint can omit a class name that they imply."""

import builtins
import enum
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

from semel._signatures import annotations_of, signature_of

_Written = tuple[Any, Mapping[str, Any]]
"""An annotation, and the names of the module that it was written in."""

_WRAPPERS = (typing.Annotated, typing.Final, typing.Required, typing.NotRequired)
_REMEMBERED_PARTS = 256


class _Unresolved(type):
    """Stands for a class that is local, or imported only for type checkers. It has only a name."""

    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Unresolved(name, (), {})


class _LenientNamespace(dict[str, Any]):
    """A module's names for evaluating an annotation, where a missing name is `_Unresolved`."""

    def __missing__(self, name: str) -> Any:
        for module in (builtins, typing):
            if hasattr(module, name):
                return getattr(module, name)
        return _Unresolved(name, (), {})


class Annotation:
    """The types that one place in a payload is declared to hold. The strict rule consults it.

    It is read when a model is first met there, by which time every module has been imported.
    One that cannot be read declares nothing, so that names count.
    """

    def __init__(self, read: Callable[[], Sequence[_Written]] = tuple) -> None:
        self._read = read
        self._parts: dict[str | int | None, Annotation] = {}

    @classmethod
    def of_parameter(cls, function: Callable[..., Any], name: str | None = None) -> Self:
        """The annotation of the named parameter, or of the first. For `*args` it is a tuple's."""

        def read() -> list[_Written]:
            parameters = signature_of(function).parameters
            parameter = parameters[next(iter(parameters)) if name is None else name]
            written = parameter.annotation
            if name is not None and parameter.kind is parameter.VAR_POSITIONAL:
                written = types.GenericAlias(tuple, (written, ...))
            return [(written, globals_of(function))]

        return cls(read)

    @classmethod
    def of_result(cls, function: Callable[..., Any]) -> Self:
        return cls(lambda: [(signature_of(function).return_annotation, globals_of(function))])

    @classmethod
    def of_field(cls, kind: Any, name: str) -> Self:
        return cls(lambda: _field(kind, name))

    @cached_property
    def _members(self) -> list[_Written]:
        """The members of a union, or the one type."""
        try:
            members = [member for written in self._read() for member in _members(*written)]
        except RecursionError:  # The payload's depth is to blame, so this must not be remembered.
            raise
        except Exception:
            return []
        found: list[_Written] = []
        for member in members:
            if all(member[0] != other for other, _ in found):
                found.append(member)
        return found

    @cached_property
    def classes(self) -> list[Any]:
        """The classes that the annotation allows, apart from None."""
        origins: list[Any] = [typing.get_origin(member) or member for member, _ in self._members]
        return [origin for origin in origins if origin is not types.NoneType]

    def name_for(self, kind: type) -> str | None:
        """The class name to put in the fingerprint, or None if the annotation implies the class."""
        classes = self.classes
        if len(classes) == 1 and classes[0] is kind:
            return None
        name = kind.__qualname__.rpartition("<locals>.")[2]
        namesakes = [c for c in classes if getattr(c, "__name__", "") == kind.__name__]
        if len(namesakes) == 1 and (namesakes[0] is kind or isinstance(namesakes[0], _Unresolved)):
            # The annotation says which class has this name, so the class can move.
            return name if len(classes) > 1 else None
        return _full_name(kind, name)

    @cached_property
    def has_several_enums(self) -> bool:
        return sum(isinstance(kind, enum.EnumType | _Unresolved) for kind in self.classes) > 1

    @cached_property
    def _varies_by_step(self) -> bool:
        return any(typing.is_typeddict(m) or _positions(m) for m, _ in self._members)

    def part(self, step: str | int) -> "Annotation":
        """The annotation of a container's member or element."""
        if not self._members:
            return self
        place = step if self._varies_by_step else None
        if (part := self._parts.get(place)) is None:
            part = Annotation(lambda: self._written_parts(step))
            if len(self._parts) < _REMEMBERED_PARTS:  # A payload's maker chooses the steps.
                self._parts[place] = part
        return part

    def _written_parts(self, step: str | int) -> list[_Written]:
        parts = []
        for member, names in self._members:
            if typing.is_typeddict(member):
                parts += _field(member, step)
            elif positions := _positions(member):
                parts += [(part, names) for at, part in enumerate(positions) if at == step]
            elif arguments := [a for a in typing.get_args(member) if a is not ...]:
                parts.append((arguments[-1], names))
        return parts


UNANNOTATED = Annotation()


@lru_cache(maxsize=1024)
def _full_name(kind: Any, name: str) -> str:
    """A class's full name, which is the same whether its module is imported or run as a script."""
    if proto_name := getattr(getattr(kind, "DESCRIPTOR", None), "full_name", None):
        return str(proto_name)
    module = kind.__module__
    script = sys.modules.get(module) if module in ("__main__", "__mp_main__") else None
    if spec := getattr(script, "__spec__", None):
        module = spec.name
    elif file := getattr(script, "__file__", None):
        path = Path(file).absolute()
        packages = takewhile(lambda folder: (folder / "__init__.py").exists(), path.parents)
        module = ".".join(reversed([path.stem, *(folder.name for folder in packages)]))
    return f"{module}.{name}"


def globals_of(function: Callable[..., Any]) -> dict[str, Any]:
    inner = inspect.unwrap(getattr(function, "func", function))
    return getattr(inner, "__globals__", {})


def _positions(member: Any) -> tuple[Any, ...]:
    """The elements of `tuple[A, B]`."""
    arguments = typing.get_args(member) if typing.get_origin(member) is tuple else ()
    return () if ... in arguments else arguments


def _field(kind: Any, name: str | int) -> list[_Written]:
    if hasattr(kind, "__pydantic_root_model__"):
        return [(kind.model_fields[name].annotation, _module_names(kind))]
    for base in kind.__mro__:
        if name in (declared := annotations_of(base)):
            return [(declared[str(name)], _module_names(base))]
    return []


def _module_names(kind: type) -> Mapping[str, Any]:
    return getattr(sys.modules.get(kind.__module__), "__dict__", {})


def _members(written: Any, names: Mapping[str, Any]) -> list[_Written]:
    if isinstance(written, typing.ForwardRef):
        written = written.__forward_arg__
    if isinstance(written, str):
        # As `typing.get_type_hints` does, but for one annotation, and a name may be missing.
        return _members(eval(written, {}, _LenientNamespace(names)), names)
    origin = typing.get_origin(written)
    if origin in _WRAPPERS:
        return _members(typing.get_args(written)[0], names)
    if origin in (typing.Union, types.UnionType):
        return [member for part in typing.get_args(written) for member in _members(part, names)]
    for alias in ("__supertype__", "__value__"):  # A NewType, and a `type` statement.
        if not isinstance(written, type) and hasattr(written, alias):
            return _members(getattr(written, alias), names)
    return [(types.NoneType if written is None else written, names)]
