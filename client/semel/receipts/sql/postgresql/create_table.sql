CREATE TABLE IF NOT EXISTS semel_receipts (
    -- A SHA-256 of the three names. At their longest they would not fit in an index entry.
    id          bytea PRIMARY KEY,
    namespace   text NOT NULL,
    scope       text NOT NULL,
    key         text NOT NULL,
    fingerprint text NOT NULL,
    -- The format of result. Version 1 is a serialized semel.v1.Result.
    version     smallint NOT NULL,
    result      bytea NOT NULL,
    created_at  timestamptz NOT NULL DEFAULT clock_timestamp()
)
