"""The reconciler, which asks what became of keys in doubt and resolves them."""
