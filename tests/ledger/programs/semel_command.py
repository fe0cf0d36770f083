"""`semel serve` or `semel gateway`, tapped."""

import sys

from semel_server.__main__ import main
from tests.ledger import mutants
from tests.ledger.programs import taps
from tests.ledger.timings import TIMEOUT

if sys.argv[1] == "serve":
    taps.tap_server()
else:
    import semel

    taps.tap_client()
    mutants.apply("gateway")
    semel.AsyncClient.__init__.__kwdefaults__["timeout"] = TIMEOUT  # It is no gateway setting.
main()
