"""`semel serve` or `semel gateway`, tapped."""

import sys

from semel_server.__main__ import main
from tests.ledger import mutants
from tests.ledger.programs import taps
from tests.ledger.timings import RECORD_TIMEOUT, TIMEOUT

if sys.argv[1] == "serve":
    taps.tap_server()
else:
    import semel

    taps.tap_client()
    mutants.apply("gateway")
    # The gateway has no setting for these.
    semel.AsyncClient.__init__.__kwdefaults__.update(timeout=TIMEOUT, record_timeout=RECORD_TIMEOUT)
main()
