"""`python -m sdks.conformance [CLIENT...] [--command CMD] [-k TEXT]` runs the suite."""

import argparse
import shlex
import sys

from sdks.conformance.driver import CLIENTS, command_for
from sdks.conformance.runner import Runner
from sdks.conformance.scenario import load


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sdks.conformance")
    parser.add_argument("clients", nargs="*", help=f"of {', '.join(CLIENTS)} and broken")
    parser.add_argument("--command", help="runs a driver of your own")
    parser.add_argument("-k", default="", help="only the scenarios whose names contain this")
    arguments = parser.parse_args()
    if unknown := set(arguments.clients) - {*CLIENTS, "broken"}:
        parser.error(f"there is no client named {unknown.pop()!r}")
    scenarios = [scenario for scenario in load() if arguments.k in scenario.name]
    if not scenarios:
        parser.error(f"no scenario's name contains {arguments.k!r}")

    names = arguments.clients or ([] if arguments.command else CLIENTS)
    commands = {name: command_for(name) for name in names}
    if arguments.command:
        commands[arguments.command] = [*shlex.split(arguments.command)]
    failed = False
    for name, command in commands.items():
        passed = 0
        with Runner(command) as runner:
            for scenario in scenarios:
                try:
                    runner.run(scenario)
                    passed += 1
                except AssertionError as failure:
                    failed = True
                    print(f"{name} fails {scenario.name!r}\n  {failure}", flush=True)
        print(f"{name}: {passed} of {len(scenarios)} passed", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
