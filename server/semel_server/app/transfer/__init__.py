"""Work on a store's rows without a server: export, import, retiring a store, and rekeying."""
