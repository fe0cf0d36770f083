"""The `semel` command."""

import os
import sys


def main() -> None:
    # gRPC's core would otherwise print lines of its own between ours.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        from semel_server.cli import run
    except ModuleNotFoundError as error:
        sys.exit(f"semel: this command needs the `server` extra ({error.name} is not installed)")
    run()


if __name__ == "__main__":
    main()
