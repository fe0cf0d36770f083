"""Whether a store may be trusted, and what its time is. See docs/explanation/lost-writes.md.

`judge.judge` decides, with no I/O. `observe.observe` gathers what it needs, and
`engine.store_link.StoreLink` acts on what it returns.
"""
