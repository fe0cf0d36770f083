"""Which values the strict rule tells apart, and which it takes for the same."""

import dataclasses
import enum
import itertools
import math
import subprocess
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated, Any, NamedTuple, NewType, Optional, TypedDict
from uuid import UUID, uuid4

import attrs
import msgspec
import pydantic
import pytest
from google.protobuf.wrappers_pb2 import Int32Value, UInt32Value
from pydantic import BaseModel, Field

from semel._api.arguments import Arguments
from semel._values.annotations import Annotation
from semel._values.payload import identify
from semel.fingerprint import json_fingerprint
from tests.identity.programs import load

pytestmark = pytest.mark.fast

MAKERS = {
    "pydantic": lambda name: pydantic.create_model(
        name, id=(int, ...), __config__={"frozen": True}
    ),
    "dataclass": lambda name: dataclasses.make_dataclass(name, ["id"], frozen=True),
    "attrs": lambda name: attrs.make_class(name, ["id"], frozen=True),
    "msgspec": lambda name: msgspec.defstruct(name, ["id"], frozen=True),
    "named tuple": lambda name: NamedTuple(name, [("id", int)]),
}
# An annotation around a class, and a value of that shape around an instance.
PLACES = {
    "bare": (lambda c: c, lambda v: v),
    "optional": (lambda c: Optional[c], lambda v: v),  # noqa: UP045
    "annotated": (lambda c: Annotated[c, "note"], lambda v: v),
    "new type": (lambda c: NewType("Id", c), lambda v: v),
    "list": (lambda c: list[c], lambda v: [v]),
    "sequence": (lambda c: Sequence[c] | None, lambda v: deque([v])),
    "set": (lambda c: frozenset[c], lambda v: frozenset([v])),
    "pair": (lambda c: tuple[int, c], lambda v: (1, v)),
    "tuple": (lambda c: tuple[c, ...], lambda v: (v, v)),
    "mapping": (lambda c: Mapping[str, list[c]], lambda v: {"a": [v]}),
    "typed dict": (lambda c: TypedDict("Event", {"n": int, "a": c}), lambda v: {"n": 1, "a": v}),
}


def strict(value, annotation=Any, ignore=()):
    return identify("x", value, ignore, Annotation(lambda: [(annotation, {})])).strict


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_class_counts_by_name_unless_it_is_the_annotated_one(make):
    capture, refund = make("Capture"), make("Refund")
    for name, (annotate, place) in PLACES.items():
        one, other = place(capture(id=1)), place(refund(id=1))
        for annotation in (annotate(capture | refund), annotate(capture), annotate(object), Any):
            assert strict(one, annotation) != strict(other, annotation), name
        assert strict(one, annotate(capture)) == strict(other, annotate(refund)), name
    assert strict({capture(id=1): 5}) != strict({refund(id=1): 5}) != strict({refund(id=1): 6})


def test_other_classes_count_too():
    class Captures(pydantic.RootModel[list[int] | int]): ...

    class Refunds(pydantic.RootModel[list[int] | int]): ...

    values = [Captures([1]), Refunds([1]), Captures(1), Refunds(1), [1], 1]
    values += [Int32Value(value=1), UInt32Value(value=1)]
    assert len({strict(value) for value in values}) == len(values)


def test_an_enum_counts_by_class_only_in_a_union_of_enums():
    capture, refund = (enum.StrEnum(name, ["FULL"]) for name in ("Capture", "Refund"))
    both = list[capture | refund]
    assert strict([capture.FULL], both) != strict([refund.FULL], both)
    assert strict(capture.FULL) == strict(capture.FULL, capture | int) == strict("full")
    assert strict({capture.FULL: 1, "a": 2}, ignore=["/full"]) == strict({"a": 2})


def test_a_subclass_is_not_its_annotated_base():
    base = MAKERS["dataclass"]("Command")
    kinds = [base, *(type(name, (base,), {}) for name in ("Capture", "Refund", "Command"))]
    assert len({strict(kind(1), base) for kind in kinds}) == 4


def test_namesakes_in_a_union_count_by_module():
    source = "import dataclasses\nRequest = dataclasses.dataclass(type('Request', (), {}))"
    one, other = (load(source)["Request"] for _ in range(2))
    assert strict(one(), one | other) != strict(other(), one | other)
    assert strict([one()], list[one] | list[other]) != strict([other()], list[one] | list[other])


@pytest.mark.parametrize("annotation", [Any, object, int | str])
def test_namesakes_that_no_annotation_names_count_by_module(annotation):
    source = "import dataclasses\n@dataclasses.dataclass\nclass Request: ..."
    one, other = (load(source)["Request"] for _ in range(2))
    assert strict(one(), annotation) != strict(other(), annotation)


def test_a_class_is_the_same_whether_its_module_is_run_or_imported(tmp_path):
    (package := tmp_path / "shop").mkdir()
    (package / "__init__.py").touch()
    (package / "worker.py").write_text(
        "import dataclasses\nfrom semel._values.payload import identify\n"
        "@dataclasses.dataclass\nclass Job: ...\nprint(identify('job', Job()).strict)"
    )
    for way in (["shop/worker.py"], ["-m", "shop.worker"], ["-c", "import shop.worker"]):
        printed = subprocess.check_output([sys.executable, *way], cwd=tmp_path, text=True)
        assert printed.strip() == json_fingerprint('{"__class__": "shop.worker.Job"}')


@pytest.mark.parametrize("written", ["{}", "models.{} | None", "Optional[{}]", "Annotated[{}, 1]"])
def test_a_class_that_is_imported_only_for_type_checkers_can_be_renamed(written):
    capture, renamed = map(MAKERS["dataclass"], ["Capture", "Renamed"])
    before = strict(capture(1), written.format("Capture"))
    assert before == strict(renamed(1), written.format("Renamed")) == strict(capture(1), capture)
    assert before != strict(renamed(1), written.format("Capture"))


@pytest.mark.parametrize("written", ["not python", "1 / 0", "Missing[Capture]", 7])
def test_an_annotation_that_cannot_be_read_lets_names_count(written):
    capture = MAKERS["dataclass"]("Capture")
    assert strict(capture(1), written) == strict(capture(1))


def test_a_recursive_annotation_is_followed_only_as_far_as_the_value():
    source = """if True:
        import dataclasses
        @dataclasses.dataclass
        class {0}:
            children: "list[{0}]"
        tree = {0}([{0}([{0}([])])])
    """
    one, other = (load(source.format(name))["tree"] for name in ("Node", "Tree"))
    assert strict(one, type(one)) == strict(other, type(other))


class Address(BaseModel):
    city: str | None = None
    id: UUID = Field(default_factory=uuid4)


@dataclass
class Limits:
    daily: int = 1


class Order(BaseModel):
    items: list[str] = []
    usual: list[str] = ["bag"]
    notes: dict[str, list[int]] = Field(default_factory=lambda: {"a": [1]})
    labels: set[str] = Field(default_factory=set)
    address: Address = Field(default_factory=Address)
    home: Address = Address(city="Paris")
    limits: Limits = Field(default_factory=Limits)
    pair: tuple[list[int]] = ([],)
    derived: list[str] = Field(default_factory=lambda data: list(data["usual"]))
    currency: str = "USD"


def test_whatever_is_changed_in_place_counts():
    changes = [
        lambda order: None,
        lambda order: order.items.append("a"),
        lambda order: order.items.append("b"),
        lambda order: order.usual.clear(),
        lambda order: order.notes["a"].append(2),
        lambda order: order.notes.update(a=[True]),
        lambda order: order.labels.add("a"),
        lambda order: setattr(order.address, "city", None),
        lambda order: setattr(order.home, "city", "Rome"),
        lambda order: setattr(order.limits, "daily", 2),
        lambda order: order.pair[0].append(1),
        lambda order: order.derived.append("a"),
        lambda order: setattr(order, "currency", "USD"),
        lambda order: object.__setattr__(order, "currency", "EUR"),
    ]

    def after(change):
        change(order := Order())
        return strict(order, Order)

    assert len({after(change) for change in changes}) == len(changes)
    assert [after(change) for change in changes] == [after(change) for change in changes]
    assert after(changes[0]) == json_fingerprint("{}")


def test_a_default_that_every_instance_shares_counts_once_it_is_filled():
    shared = []
    model = pydantic.create_model("Cart", items=(list, Field(default_factory=lambda: shared)))
    empty = strict(model())
    model().items.append(1)
    assert strict(model()) != empty


def test_a_default_that_a_validator_makes_does_not_count():
    counter = itertools.count()

    class Event(BaseModel):
        at: Annotated[int | None, pydantic.AfterValidator(lambda at: at or next(counter))] = Field(
            None, validate_default=True
        )

    assert strict(Event()) == strict(Event()) != strict(Event(at=1))


def test_fields_that_an_orm_loaded_count():
    def loaded(id_):
        row = Address.model_construct(set(), id=id_)
        vars(row)["_sa_instance_state"] = object()
        return row

    assert strict(loaded(UUID(int=1))) != strict(loaded(UUID(int=2)))


def test_extras_count_beside_fields_and_the_class():
    class Loose(BaseModel, extra="allow"):
        cents: int = Field(0, alias="amount")

    given = [{}, {"x": None}, {"__class__": 1}, {"__class__": 2}, {"cents": 1}, {"amount": 1}]
    given += [{"amount": 2, "cents": 1}]
    assert len({strict(Loose(**fields)) for fields in given}) == len(given)


def test_none_and_empty_are_never_the_same_in_one_class():
    @dataclass
    class Patch:
        tags: list[str] = field(default_factory=list)
        maybe: list[str] | None = None
        sloppy: list[str] = None

    variants = [Patch(), Patch(tags=None), Patch(maybe=[]), Patch(sloppy=[]), Patch(tags={})]
    assert len({strict(patch) for patch in variants}) == len(variants)


def test_empty_from_before_a_deploy_is_not_none_from_after_it():
    before = dataclasses.make_dataclass("Patch", [("tags", list[str])])
    after = dataclasses.make_dataclass("Patch", [("tags", list[str] | None, None)])
    assert strict(after([]), after) == strict(before([]), before) != strict(after(None), after)


def test_a_struct_tells_null_from_unset():
    class Patch(msgspec.Struct):
        city: str | msgspec.UnsetType | None = msgspec.UNSET
        phone: str | msgspec.UnsetType | None = msgspec.UNSET

    bodies = ["{}", '{"city": null}', '{"phone": null}']
    assert len({strict(msgspec.json.decode(body, type=Patch)) for body in bodies}) == 3


def test_an_ignored_path_leads_into_a_class_that_counts_by_name():
    capture, refund = map(MAKERS["pydantic"], ["Capture", "Refund"])
    values = [{"all": [kind(id=n)]} for kind in (capture, refund) for n in (1, 2)]
    assert len({strict(value, ignore=["/all/0/id"]) for value in values}) == 2


def calls(function, ignore=(), select=None):
    arguments = Arguments(function)
    identifier = arguments.identifier(ignore, select)
    return lambda *args, **kwargs: identifier(arguments.bind(args, kwargs))


def test_plain_arguments_have_the_fingerprint_of_their_json_twice():
    call = calls(lambda order, cents=1, *rest, **more: None)
    expected = json_fingerprint('{"order": {"a": [1.5]}, "cents": 2, "x": 0.1}')
    assert call({"a": [1.5]}, 2, x=Decimal("0.10")) == (expected, expected, "")


@pytest.mark.parametrize("default", [object(), math.inf, "\ud800"], ids=["object", "inf", "text"])
def test_a_default_that_is_not_data_may_be_passed_on(default):
    call = calls(lambda cents, timeout=default: None)
    assert call(1, default) == call(1) != call(1, 5)


def test_annotations_of_variadic_parameters_and_of_payload_are_followed():
    def versions(kind):
        def function(*items: kind, **named: kind): ...

        def select(items) -> kind:
            return items[0]

        return calls(function)(kind(1), a=kind(2)), calls(function, select=select)(kind(1))

    assert versions(MAKERS["dataclass"]("Item")) == versions(MAKERS["dataclass"]("Renamed"))


def test_strict_fingerprints_are_pinned():
    capture, pair = MAKERS["dataclass"]("Capture"), MAKERS["named tuple"]("Pair")
    capture.__module__ = pair.__module__ = "shop"
    value = [capture(1), pair(1), Int32Value(value=1), Address(city=None), {capture(1): 2}]
    assert strict(value, list[Address | int]) == json_fingerprint("""[
        {"id": 1, "__class__": "shop.Capture"},
        [1, {"__class__": "shop.Pair"}],
        {"__value__": 1, "__class__": "google.protobuf.Int32Value"},
        {"city": null, "__class__": "Address"},
        [[{"id": 1, "__class__": "shop.Capture"}, 2]]
    ]""")
