"""Reads the scenarios, and makes one of each vector."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

import semel

HERE = Path(__file__).parent

Step = dict[str, Any]


@dataclass(frozen=True)
class Scenario:
    """Steps for the runner. `client` adds to the settings with which the client is opened."""

    name: str
    steps: list[Step]
    client: dict[str, Any] = field(default_factory=dict)
    replicas: int = 1


def load() -> list[Scenario]:
    scenarios = []
    for path in sorted((HERE / "scenarios").glob("*.yaml")):
        for entry in yaml.safe_load(path.read_text(encoding="utf-8")):
            scenarios += [Scenario(**_filled(entry, row)) for row in entry.pop("each", [{}])]
    return scenarios + list(_from_vectors())


def _filled(node: Any, row: dict[str, Any]) -> Any:
    """Puts a row of `each` into a scenario, wherever it says $name."""
    if isinstance(node, dict):
        return {_filled(name, row): _filled(item, row) for name, item in node.items()}
    if isinstance(node, list):
        return [_filled(item, row) for item in node]
    if isinstance(node, str):
        for name, value in row.items():
            if node == f"${name}":
                return value
            node = node.replace(f"${name}", str(value))
    return node


def _from_vectors() -> Iterator[Scenario]:
    vectors = json.loads((HERE / "vectors.json").read_text(encoding="utf-8"))
    finish: list[Step] = [
        {"send": {"do": "return", "value": "1"}},
        {"expect": {"event": "returned"}},
    ]

    def start(**once: str) -> list[Step]:
        return [{"send": {"do": "once", **once}}, {"expect": {"event": "work"}}]

    for vector in vectors["fingerprints"]:
        sent = {"sent": {"claim": {"fingerprint": vector["fingerprint"]}}}
        steps = [*start(payload=vector["payload"]), sent, *finish]
        yield Scenario(f"the fingerprint of {vector['name']}", steps)
    for vector in vectors["wire_scopes"]:
        sent = {"sent": {"claim": {"scope": vector["wire_scope"]}}}
        steps = [*start(operation=vector["operation"], scope=vector["scope"]), sent, *finish]
        yield Scenario(f"the wire scope {vector['wire_scope']}", steps)
    for vector in vectors["downstream_keys"]:
        names = {
            "namespace": vector["namespace"] or "default",
            "scope": semel.wire_scope(vector["operation"], vector["scope"]),
        }
        steps = [
            {"send": {"do": "derive_key", **names, "key": vector["key"], "step": vector["step"]}},
            {"expect": {"event": "downstream_key", "key": vector["downstream_key"]}},
            *start(operation=vector["operation"], scope=vector["scope"], key=vector["key"]),
            {"send": {"do": "downstream_key", "step": vector["step"]}},
            {"expect": {"event": "downstream_key", "key": vector["downstream_key"]}},
            *finish,
        ]
        client = {"env": {"SEMEL_NAMESPACE": vector["namespace"]}}
        yield Scenario(f"the downstream key {vector['downstream_key']}", steps, client)
