CREATE TABLE IF NOT EXISTS semel_receipts (
    -- A SHA-256 of the three names.
    id          blob PRIMARY KEY,
    namespace   text NOT NULL,
    scope       text NOT NULL,
    key         text NOT NULL,
    fingerprint text NOT NULL,
    -- The format of result. Version 1 is a serialized semel.v1.Result.
    version     integer NOT NULL,
    result      blob NOT NULL,
    -- In UTC.
    created_at  text NOT NULL DEFAULT CURRENT_TIMESTAMP
)
