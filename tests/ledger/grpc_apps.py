"""Unchanged Go and Java gRPC services, each behind a gateway that reads its reflection."""

import asyncio
import random
import subprocess
from contextlib import AsyncExitStack
from pathlib import Path

import grpc
from google.protobuf.wrappers_pb2 import StringValue
from grpc import StatusCode

from tests.ledger.apps import BehindGateway
from tests.ledger.timings import LEASE
from tests.support.programs import ROOT, program

SOURCES = ROOT / "tests/ledger/programs"
IMPATIENT = 0.1
"""The share of all tries, beside the customers' own, that hang up or have too short a deadline."""

_CHANNEL = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 500)]
_TRY_AGAIN = {
    StatusCode.ABORTED,
    StatusCode.CANCELLED,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.INTERNAL,
    StatusCode.UNAVAILABLE,
}


class GrpcApp(BehindGateway):
    scheme = "grpc"

    async def connect(self, cleanup: AsyncExitStack) -> None:
        self._stubs = []
        for replica in self.replicas:
            channel = grpc.aio.insecure_channel(replica.address, _CHANNEL)
            await cleanup.enter_async_context(channel)
            self._stubs.append(
                channel.unary_unary(
                    "/shop.Payments/Pay", StringValue.SerializeToString, StringValue.FromString
                )
            )

    async def ask(self, payment: str, impatient: bool) -> str:
        account, order = payment.split("/")
        metadata = [("idempotency-key", order), ("x-account", account)]
        patience = random.uniform(0.001, 0.05) if impatient or random.random() < IMPATIENT else None
        hangs_up = patience and random.random() < 0.5
        deadline = patience if patience and not hangs_up else LEASE
        call = random.choice(self._stubs)(
            StringValue(value=order), metadata=metadata, timeout=deadline
        )
        if hangs_up:
            asyncio.get_running_loop().call_later(patience, call.cancel)
        if (code := await call.code()) in _TRY_AGAIN:
            return "again"
        if code is StatusCode.OK:
            kind, detail = "answered", (await call).value
        else:
            detail = (await call.trailing_metadata()).get("idempotency-problem") or code.name
            kind = "held" if detail == "held" else "refused"
        self.world.journal.note(kind, payment, self.name, detail)
        return kind


class Go(GrpcApp):
    name, effects, share, room = "go", ("go",), 0.03, 30

    def command(self) -> list[str]:
        """With the libraries of the Go client's module, and none of its code."""
        binary = str(self.world.journal_path.with_name("go_app"))
        _run(program("go"), "build", "-o", binary, SOURCES / "go_app.go", cwd=ROOT / "sdks/go")
        return [binary]


class Java(GrpcApp):
    name, effects, share, room = "java", ("java",), 0.03, 30

    def command(self) -> list[str]:
        directory = self.world.journal_path.parent
        listed, source = directory / "classpath", SOURCES / "java_app"
        maven = [program("nice"), "-n", "5", program("mvn"), "--batch-mode", "--quiet"]
        _run(*maven, "dependency:build-classpath", f"-Dmdep.outputFile={listed}", cwd=source)
        classpath = f"{directory}:{listed.read_text()}"
        _run(program("javac"), "-cp", classpath, "-d", directory, "Shop.java", cwd=source)
        # These make a small JVM that starts quickly, since the faults restart it often.
        flags = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xmx128m"]
        return [program("java"), *flags, "-cp", classpath, "Shop"]


def _run(*command: str | Path, cwd: Path) -> None:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
