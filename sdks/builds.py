"""Builds the TypeScript, Go and Java drivers that the tests and benchmarks run."""

import fcntl
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from tests.support.programs import ROOT, program

SDKS = ROOT / "sdks"
BUILD = ROOT / "build" / "sdks"


@contextmanager
def build_lock() -> Iterator[None]:
    """Makes test workers take turns, since they share the output and Maven's local repository."""
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def make(*arguments: str, env: dict[str, str] | None = None) -> None:
    """Runs a target of sdks/Makefile."""
    with build_lock():
        done = subprocess.run(
            [program("make"), "--silent", "-C", SDKS, *arguments],
            # The flags of a make that is running the tests are not meant for this one.
            env=os.environ | {"MAKEFLAGS": ""} | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    if done.returncode:
        raise RuntimeError(f"make {' '.join(arguments)} failed:\n{done.stdout}")


@cache
def driver_command(language: str, driver: str) -> list[str | Path]:
    """The command of a language's "conformance" or "benchmark" driver, freshly built."""
    runtime = program({"typescript": "node", "go": "go", "java": "java"}[language])
    make(language)
    if language == "go":
        return [BUILD / driver]
    if language == "java":
        built = SDKS / "java" / "drivers" / "target"
        classes = os.pathsep.join([str(built / "classes"), (built / "classpath").read_text()])
        # A JVM starts sooner without its optimising compiler, which only a benchmark needs.
        flags = [] if driver == "benchmark" else ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
        return [runtime, *flags, "-cp", classes, f"dev.semel.drivers.{driver.title()}"]
    return [runtime, SDKS / "typescript" / "build" / "drivers" / f"{driver}.js"]
