"""Random programs, each a few models and one function, with random calls and safe deploys.

A call is described as plain data that says what its maker passed. Two calls are the same call
exactly when their descriptions are equal, which gives the tests an oracle apart from Semel.
"""

import copy
import itertools
import sys
import types
from dataclasses import dataclass

# Few, so that a value often equals a default, the old or the new.
SCALARS = ["None", "True", "1", "2", "'1'", "'USD'", "'EUR'"]
FLAVOURS = {
    "pydantic": "class {}(pydantic.BaseModel, arbitrary_types_allowed=True):",
    "dataclass": "@dataclasses.dataclass(kw_only=True)\nclass {}:",
    "attrs": "@attrs.define(kw_only=True)\nclass {}:",
    "msgspec": "class {}(msgspec.Struct, kw_only=True):",
}
FACTORIES = {
    "pydantic": "pydantic.Field(default_factory={})",
    "dataclass": "dataclasses.field(default_factory={})",
    "attrs": "attrs.Factory({})",
    "msgspec": "msgspec.field(default_factory={})",
}
IMPORTS = "import attrs, dataclasses, msgspec, pydantic, uuid\nfrom typing import Any"
SCALAR = ("scalar",)
_numbers = itertools.count()


@dataclass
class Slot:
    """A field or a parameter. `default` is source text, or a factory's in a list."""

    type: tuple
    default: str | list | None


@dataclass
class Model:
    name: str
    flavour: str
    fields: dict
    in_union: bool = False


class Program:
    def __init__(self, rng):
        self.models = []
        self.postponed = rng.random() < 0.5
        self.parameters = {
            f"p{n}": self._slot(rng, self._type(rng, 3), factories=False)
            for n in range(rng.randint(1, 3))
        }

    def _type(self, rng, depth):
        shape = rng.choice(["scalar", "list", "dict", "model", "model", "optional", "union"])
        if depth == 0 or shape == "scalar":
            return SCALAR
        if shape in ("list", "dict"):
            return shape, self._type(rng, depth - 1)
        flavour = rng.choice([*FLAVOURS, "pydantic"])
        fields = {
            f"f{n}": self._slot(rng, self._type(rng, depth - 1), flavour == "pydantic")
            for n in range(rng.randint(1, 3))
        }
        members = []
        for _ in range(2 if shape == "union" else 1):  # A union's members have equal fields.
            members.append(len(self.models))
            name = f"Model{next(_numbers)}"
            self.models.append(Model(name, flavour, copy.deepcopy(fields), shape == "union"))
        return shape, *members

    def _slot(self, rng, kind, factories):
        if kind == SCALAR:
            return Slot(kind, rng.choice([None, *SCALARS, *[["uuid.uuid4"]] * 2 * factories]))
        if kind[0] == "optional":
            return Slot(kind, rng.choice([None, "None"]))
        return Slot(kind, [kind[0]] if kind[0] in ("list", "dict") and factories else None)

    def deployed(self, rng):
        """This program after some of the changes that the docs call safe. It also moves."""
        new = copy.deepcopy(self)
        new.postponed = rng.random() < 0.5
        for model in new.models:
            if not model.in_union and rng.random() < 0.5:
                model.name = f"Renamed{next(_numbers)}"
            added = [Slot(SCALAR, "None")]
            if model.flavour == "pydantic":
                added += [Slot((s, SCALAR), [s]) for s in ("list", "dict")]
                added += [Slot(SCALAR, "'USD'"), Slot(SCALAR, ["uuid.uuid4"])]
                added += [Slot(("list", SCALAR), "[1]")]
            model.fields = _changed(rng, model.fields, added)
        new.parameters = _changed(rng, new.parameters, [Slot(SCALAR, s) for s in SCALARS])
        return new

    def call(self, rng):
        return self._given(rng, self.parameters, may_omit=True)

    def _given(self, rng, slots, may_omit):
        return {
            name: self._value(rng, slot.type)
            for name, slot in slots.items()
            if not (may_omit and slot.default and rng.random() < 0.4)
        }

    def _value(self, rng, kind):
        if kind == SCALAR:
            return rng.choice(SCALARS)
        if kind[0] == "list":
            return [self._value(rng, kind[1]) for _ in range(rng.randint(0, 2))]
        if kind[0] == "dict":
            return {name: self._value(rng, kind[1]) for name in rng.sample("ab", rng.randint(0, 2))}
        if kind[0] == "optional" and rng.random() < 0.3:
            return "None"
        model = self.models[number := rng.choice(kind[1:])]
        # Only pydantic knows which of its fields were given.
        return number, self._given(rng, model.fields, may_omit=model.flavour == "pydantic")

    def varied(self, rng, call):
        """A call that differs in one place, or by chance in none."""
        return self._varied_given(rng, self.parameters, call, may_omit=True)

    def _varied_given(self, rng, slots, given, may_omit):
        name = rng.choice(list(slots))
        slot = slots[name]
        if name not in given:
            spelled_out = slot.default in SCALARS and rng.random() < 0.5
            return given | {name: slot.default if spelled_out else self._value(rng, slot.type)}
        if may_omit and slot.default and rng.random() < 0.3:
            return {other: value for other, value in given.items() if other != name}
        return given | {name: self._varied(rng, slot.type, given[name])}

    def _varied(self, rng, kind, value):
        if isinstance(value, tuple):
            number, given = value
            if kind[0] == "union" and rng.random() < 0.5:
                return sum(kind[1:]) - number, given
            model = self.models[number]
            return number, self._varied_given(rng, model.fields, given, model.flavour == "pydantic")
        if isinstance(value, str) or not value or rng.random() < 0.2:
            return self._value(rng, kind)
        step = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = copy.copy(value)
        value[step] = self._varied(rng, kind[1], value[step])
        return value

    def source(self):
        lines = ["from __future__ import annotations"] * self.postponed + [IMPORTS]
        for model in self.models:
            lines.append(FLAVOURS[model.flavour].format(model.name))
            lines += [
                f"    {self._declare(*field, model.flavour)}" for field in model.fields.items()
            ]
        parameters = ", ".join(self._declare(name, self.parameters[name]) for name in self._order())
        return "\n".join([*lines, f"def function(key, {parameters}): return uuid.uuid4().hex"])

    def _order(self):
        return sorted(self.parameters, key=lambda name: bool(self.parameters[name].default))

    def _declare(self, name, slot, flavour=None):
        default = slot.default
        if isinstance(default, list):
            default = FACTORIES[flavour].format(*default)
        return f"{name}: {self._annotation(slot.type)}" + (f" = {default}" if default else "")

    def _annotation(self, kind):
        if kind == SCALAR:
            return "Any"
        if kind[0] in ("list", "dict"):
            return f"{'list[' if kind[0] == 'list' else 'dict[str, '}{self._annotation(kind[1])}]"
        names = [self.models[number].name for number in kind[1:]]
        return " | ".join(names + ["None"] * (kind[0] == "optional"))

    def spelled(self, rng, call):
        """The call's arguments as source text: some by position, and the rest in any order."""
        leading = list(itertools.takewhile(call.__contains__, self._order()))
        first = leading[: rng.randint(0, len(leading))]
        rest = {name: value for name, value in call.items() if name not in first}
        return ", ".join([*(self._spell(rng, call[n]) for n in first), self._keywords(rng, rest)])

    def _keywords(self, rng, given):
        return ", ".join(
            f"{name}={self._spell(rng, given[name])}" for name in _shuffled(rng, given)
        )

    def _spell(self, rng, value):
        if isinstance(value, tuple):
            return f"{self.models[value[0]].name}({self._keywords(rng, value[1])})"
        if isinstance(value, list):
            return f"[{', '.join(self._spell(rng, item) for item in value)}]"
        return f"dict({self._keywords(rng, value)})" if isinstance(value, dict) else value


def _shuffled(rng, names):
    return rng.sample(list(names), len(names))


def _changed(rng, slots, additions):
    for slot in slots.values():
        if slot.type == SCALAR and rng.random() < 0.6:
            slot.default = rng.choice(SCALARS)
    if rng.random() < 0.5:
        slots[f"added{next(_numbers)}"] = rng.choice(additions)
    return {name: slots[name] for name in _shuffled(rng, slots)}


def load(source):
    """Runs the source as a module of its own, and returns its names."""
    module = types.ModuleType(f"program{next(_numbers)}")
    sys.modules[module.__name__] = module
    exec(source, vars(module))
    return vars(module)
