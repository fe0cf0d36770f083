"""Runs each handler without Semel and with it, and says what went wrong."""

import uuid

import psycopg

import semel
from tests.differential.handlers import TABLE, Handler
from tests.differential.stacks import ACCOUNT, OPERATION, Site


class Comparison:
    def __init__(self, address, url):
        self._db = psycopg.connect(url, autocommit=True)
        self._db.execute(TABLE)
        semel.receipts.create_table(self._db)
        self._site = Site(address, url)
        self.stacks = self._site.stacks()

    def faults(self, name, handlers):
        """Yields each handler that goes wrong on the stack, with what went wrong."""
        stack = self.stacks[name]
        plain, protected = stack.serve(False), stack.serve(True)
        for handler in handlers:
            if stack.receipt == "function":
                handler = handler.in_one_transaction()
            if fault := self._fault(stack, plain, protected, handler):
                yield handler, fault

    def _call(self, stack, serve, handler: Handler, key):
        run = self._site.run = stack.library(handler, key)
        answer = serve(key)
        query = "SELECT step FROM entries WHERE request = %s ORDER BY step"
        return answer, [step for (step,) in self._db.execute(query, [key])], run

    def _fault(self, stack, plain, protected, handler):
        expected, expected_rows, _ = self._call(stack, plain, handler, uuid.uuid4().hex)
        key = uuid.uuid4().hex
        first, rows, run = self._call(stack, protected, handler, key)
        believed = run.committed
        if stack.commits_last or (stack.receipt and not run.has_committed):
            believed = believed + run.uncommitted
        if (first, rows) != (expected, expected_rows) and not _refused_lost_work(
            stack, handler, first, rows, expected_rows, believed
        ):
            return f"the first run differs: {first, rows} for {expected, expected_rows}"
        record = self._site.client.lookup(key, operation=OPERATION, scope=ACCOUNT, wait=20)
        if record.state is semel.State.STARTED:
            return "the key stays in progress"
        for _ in range(2):
            again, rows_after, rerun = self._call(stack, protected, handler, key)
            replays = again == first and not hasattr(rerun, "db")
            if rows_after != rows:
                return f"a retry adds a row: {rows_after} after {rows}"
            if first[0] < 300 and handler.clean and not replays:
                return f"a clean success does not replay: {again}"
            if first[0] < 300 and replays and rows != believed:
                return f"a success replays whose writes were undone: {rows} of {believed}"
        return None


def _refused_lost_work(stack, handler, first, rows, expected_rows, believed):
    """The documented difference: work fails loudly if a swallowed error cost all its writes."""
    if first[0] != 500 or rows or handler.clean:
        return False
    if stack.receipt == "function":  # Its one transaction is lost, or commits without some writes.
        return not expected_rows or expected_rows != believed
    # Under autocommit the rows would have stood, but for the receipt's transaction.
    loud = first[1] == "SemelError" or (stack.receipt and stack.autocommit)
    return loud and bool(believed) and not expected_rows
