"""Finds fields that a class fills with the time, which would make every rebuilt retry differ.

A pydantic model knows that such a field was not given. A dataclass, an attrs class and a Struct
do not, and leaving the field out would let two times that callers did give pass for one.
"""

import dataclasses
import time
from collections.abc import Iterator
from datetime import date
from typing import Any

from semel._json import field_names
from semel._values import basic_rule
from semel._values.annotations import Annotation
from semel._values.strict_rule import declared_defaults

_CLOCKS = (time.time, time.time_ns, time.monotonic, time.monotonic_ns)


def clock_fields(path: str, annotation: Annotation, outer: tuple[type, ...] = ()) -> Iterator[str]:
    """Yields their dotted paths, as `ignore=` takes them. No factory is called."""
    for kind in annotation.classes:
        if not isinstance(kind, type) or kind in outer or not basic_rule.is_model(kind):
            continue
        for name, factory in _factories(kind).items():
            field = Annotation.of_field(kind, name)
            is_time = any(isinstance(c, type) and issubclass(c, date) for c in field.classes)
            if factory is not None and (is_time or factory in _CLOCKS):
                yield f"{path}.{name}"
            else:
                yield from clock_fields(f"{path}.{name}", field, (*outer, kind))


def _factories(kind: Any) -> dict[str, Any]:
    """Each field's default factory, or None."""
    if hasattr(kind, "__pydantic_root_model__"):
        return {}
    if dataclasses.is_dataclass(kind):
        made = {field.name: field.default_factory for field in dataclasses.fields(kind)}
        return {name: None if f is dataclasses.MISSING else f for name, f in made.items()}
    defaults = declared_defaults(kind)
    factories = {}
    for name in field_names(kind) or ():
        default = defaults.get(name)
        # One that is given the instance derives its value from the other fields.
        derived = getattr(default, "takes_self", False)
        factories[name] = None if derived else getattr(default, "factory", None)
    return factories
