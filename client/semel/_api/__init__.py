"""The clients and the helpers that they offer: the decorator, the consumer and batches."""
