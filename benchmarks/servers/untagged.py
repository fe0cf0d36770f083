"""Today's server, which seals rows without the tag of their account, to show what that costs."""

from semel_server.__main__ import main
from semel_server.stores.sealed import Keyring

if __name__ == "__main__":
    Keyring.seal_row = Keyring.seal  # type: ignore[assignment, method-assign]
    main()
