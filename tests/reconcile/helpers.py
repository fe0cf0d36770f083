"""Puts keys in doubt, and settles them."""

import semel


def hold(client, operation, keys, **options):
    """Each key gets an attempt that ends with an unknown outcome. Returns their tokens."""
    keys, names = list(keys), {"operation": operation, "scope": "alice"}
    batch = client.batch()
    for key in keys:
        batch.claim(key, **names, fingerprint="f", on_unknown="hold", lease=600, **options)
    tokens = [grant.token for grant in batch.send()]
    for key, token in zip(keys, tokens, strict=True):
        batch.fail(key, token, "unknown", **names)
    assert batch.send() == [None] * len(keys)
    return tokens


def state(client, operation, key, scope="alice"):
    return client.lookup(key, operation=operation, scope=scope)


def settle(side, operation, find, **options):
    """One round, on a Client or on either of `tests.client.sides`."""
    found = side.reconciler(operation, find, **{"older_than": 0} | options).run_once()
    return found if isinstance(found, semel.Findings) else side.resolve(found)
