"""The `semel` command."""

import os
import sys

from semel_server.core.timings import Timings


def main(timings: Timings | None = None) -> None:
    # gRPC's core would otherwise print lines of its own between ours.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        from semel_server.cli import run
    except ModuleNotFoundError as error:
        sys.exit(f"semel: this command needs the `server` extra ({error.name} is not installed)")
    run(timings or Timings())


if __name__ == "__main__":
    main()
