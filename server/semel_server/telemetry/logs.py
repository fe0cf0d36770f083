"""Logs as JSON lines on standard error, written so that a slow reader never stalls the server."""

import atexit
import logging
import os
import re
import select
import sys
import threading
import traceback
from collections import deque
from datetime import UTC, datetime

import msgspec

# Five seconds of a busy server's lines, in some 30 MB.
MAX_LINES = 100_000
# In seconds.
_WRITE_INTERVAL = 0.05
_CLOSE_TIMEOUT = 2.0
# Encoding holds the interpreter's lock, so it is done a little at a time.
_LINES_PER_WRITE = 2000

# How gRPC reports a caller that left just as its reply was sent, which timeouts make routine.
_CALLER_LEFT = "ExecuteBatchError raised in core by servicer method"
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_encode_lines = msgspec.json.Encoder().encode_lines

log = logging.getLogger(__name__)


class LogWriter:
    """Queues lines for a thread that encodes and writes them. What does not fit is counted."""

    def __init__(self, descriptor: int, level: int) -> None:
        self.level = level
        self._descriptor = descriptor
        self._lines: deque[object] = deque()
        self._overflowed = 0
        self._unwritten = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="semel-log", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._overflowed + self._unwritten

    def put(self, line: object) -> None:
        if len(self._lines) < MAX_LINES:
            self._lines.append(line)
        else:
            self._overflowed += 1

    def close(self) -> None:
        """Write what is queued, unless the reader has stopped reading."""
        self._closing.set()
        self._thread.join(_CLOSE_TIMEOUT)

    def _run(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(_WRITE_INTERVAL)
            take = self._lines.popleft
            while count := min(len(self._lines), _LINES_PER_WRITE):
                self._write(_encode_lines([take() for _ in range(count)]))

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError:
                self._unwritten += data.count(b"\n")
                return


class _Handler(logging.Handler):
    def __init__(self, writer: LogWriter) -> None:
        super().__init__()
        self._writer = writer

    def emit(self, record: logging.LogRecord) -> None:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
        }
        if record.name.startswith("semel_server"):
            line["event"] = record.getMessage()
            line |= {name: _plain(it) for name, it in vars(record).items() if name not in _STANDARD}
        elif str(record.msg).startswith(_CALLER_LEFT):
            return
        else:
            # A library may quote values: in its arguments, in a repr, or on later lines.
            opening = re.split(r"[\n(<'\"]", str(record.msg), maxsplit=1)[0]
            line |= {"event": "library", "logger": record.name, "message": _plain(opening.strip())}
        if record.exc_info and record.exc_info[1]:
            line["exception"] = _outline(record.exc_info[1])
        self._writer.put(line)


def _plain(value: object) -> object:
    """The value in a form that cannot fail to encode."""
    if value is None or isinstance(value, (bool, int, float)):
        return value
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return str(value).encode(errors="backslashreplace").decode()


def _outline(error: BaseException) -> list[dict[str, object]]:
    """The type and stack of an exception and of its causes. Their text may quote a payload."""
    chain: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in chain:
        chain.append(cause)
        cause = cause.__cause__ or cause.__context__
    return [
        {
            "type": type(link).__qualname__,
            "stack": [
                _plain(f"{frame.f_code.co_filename}:{number} in {frame.f_code.co_name}")
                for frame, number in traceback.walk_tb(link.__traceback__)
            ],
        }
        for link in chain
    ]


def configure_logging(level: str) -> LogWriter:
    """Send the process's logs and uncaught exceptions to standard error until it exits."""
    writer = LogWriter(2, logging.getLevelNamesMapping()[level.upper()])
    atexit.register(writer.close)
    logging.basicConfig(level=logging.WARNING, handlers=[_Handler(writer)])
    logging.getLogger("semel_server").setLevel(writer.level)
    # `serving` is the only place to learn a port that the system chose.
    logging.getLogger("semel_server.app.server").setLevel(logging.INFO)
    sys.excepthook = lambda _, error, __: log.error("crashed", exc_info=error)
    threading.excepthook = lambda hook: log.error("thread_crashed", exc_info=hook.exc_value)
    return writer
