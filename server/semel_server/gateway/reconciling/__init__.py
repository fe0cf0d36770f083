"""The reconciler that asks an HTTP endpoint, for `semel reconcile` and for the gateway."""
