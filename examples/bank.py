"""The tutorial's payment provider. It charges every time that it is asked, as a careless one would.

Each charge is a line of ./charges.txt.
"""

from pathlib import Path

BOOKS = Path("charges.txt")


def _entries() -> list[list[str]]:
    lines = BOOKS.read_text().splitlines() if BOOKS.exists() else []
    return [line.split(" ", 2) for line in lines]


def charge(order: str, cents: int) -> str:
    """Take the money, and return the charge's id."""
    charge_id = f"ch_{len(_entries()) + 1}"
    with BOOKS.open("a") as books:
        print(charge_id, cents, order, file=books)
    return charge_id


def find(order: str) -> str | None:
    """Return the id of the order's charge, if it has one."""
    return next((charge_id for charge_id, _, paid_for in _entries() if paid_for == order), None)
