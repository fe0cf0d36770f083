"""python -m tests.differential SEEDS [FIRST_SEED [PART_OF_A_NAME]] runs on servers of its own."""

import sys

from tests.differential.worker import faults, open_worker
from tests.support.postgres import Postgres
from tests.support.server import SemelServer


def main(count, first="0", part=""):
    seeds = range(int(first), int(first) + int(count))
    with (
        Postgres({"fsync": "off"}) as postgres,
        SemelServer(postgres.create_database()) as server,
        open_worker(server.address, postgres.create_database()) as worker,
    ):
        found = worker.submit(faults, seeds, part).result()
    for name, its_faults in found.items():
        print(f"{name}: {len(its_faults)} of {len(seeds)} went wrong")
        for fault in sorted(its_faults, key=len)[:3]:
            print("   ", fault)
    return any(found.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
