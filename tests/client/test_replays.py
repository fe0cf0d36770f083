"""Any value either replays as it was, types and all, or is omitted."""

import enum
import random
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest

from semel._values.results import Codec

PARIS = ZoneInfo("Europe/Paris")


class Status(enum.StrEnum):
    PAID = "paid"


class Level(enum.IntEnum):
    HIGH = 1


@dataclass
class Box:
    item: Any


class Struct(msgspec.Struct):
    item: Any


class Model(pydantic.BaseModel):
    item: Any = None


class Root(pydantic.RootModel[Any]):
    pass


class Paid(NamedTuple):
    item: Any


class Refunded(NamedTuple):
    item: Any


ATOMS = [
    *(None, True, False, 0, 1, -(2**63), 2**70, 1.0, -0.0, 1e300, float("nan"), float("inf")),
    *("", "0", "-", "null", "paid", "é\0", b"", b"\xff", Decimal("1.10"), Decimal(1), UUID(int=7)),
    *(date(2030, 1, 2), time(1, 2), timedelta(-1, 2, 3), Status.PAID, Level.HIGH),
    *(datetime(2030, 1, 2, tzinfo=zone) for zone in (None, UTC, PARIS)),
]
PLAIN_KEYS = ["0", "-", 1, UUID(int=7), date(2030, 1, 2)]


def sample(rng, depth):
    """A value, and an annotation that is right for it, vague, or wrong."""
    shape = rng.randrange(7) if depth else 0
    if shape == 0:
        value = rng.choice(ATOMS)
        annotation = type(value)
    elif shape == 1:
        value = rng.choice([set, frozenset])([atom := rng.choice(ATOMS)])
        annotation = type(value)[rng.choice([type(atom), Any, str])]
    else:
        item, inner = sample(rng, depth - 1)
        if shape == 2:
            value, annotation = [item, rng.choice([item, *ATOMS[:3]])], list[inner]
        elif shape == 3:
            value, annotation = (item,), tuple[inner, ...]
        elif shape == 4:
            key = rng.choice(ATOMS)
            if not any(item is atom for atom in ATOMS):
                key = rng.choice(PLAIN_KEYS)  # Beside a model, a key keeps only its declared type.
            value, annotation = {key: item}, dict[rng.choice([type(key), str]), inner]
        else:
            annotation = rng.choice([Box, Struct, Model, Root, Paid, Refunded])
            value = Model(item=item) if annotation is Model else annotation(item)
    if rng.random() < 0.3:
        annotation = rng.choice([Any, float, str, dict, list, int | str, Box | Struct])
    return value, annotation


@pytest.mark.parametrize("seed", range(3))
def test_a_replay_is_exact_or_omitted(seed):
    rng, replayed = random.Random(seed), 0
    for _ in range(2000):
        value, annotation = sample(rng, 3)
        codec = Codec("test", annotation)
        result = codec.encode(value)
        if not result.omitted:
            assert repr(codec.decode(result)) == repr(value), annotation
            replayed += 1
    assert replayed > 1000


def test_a_union_replays_the_member_whose_parts_have_the_right_class():
    codec = Codec("test", list[Paid] | list[Refunded])
    assert type(codec.decode(codec.encode([Refunded(1)]))[0]) is Refunded
