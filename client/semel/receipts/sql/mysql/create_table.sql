CREATE TABLE IF NOT EXISTS semel_receipts (
    -- A SHA-256 of the three names. At their longest they would not fit in an index entry.
    id          binary(32) PRIMARY KEY,
    namespace   varchar(255) NOT NULL,
    scope       text NOT NULL,
    `key`       text NOT NULL,
    fingerprint text NOT NULL,
    -- The format of result. Version 1 is a serialized semel.v1.Result.
    version     smallint NOT NULL,
    result      mediumblob NOT NULL,
    -- In UTC.
    created_at  datetime(6) NOT NULL,
    INDEX semel_receipts_by_age (namespace, created_at)
) ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin
