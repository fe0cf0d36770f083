-- Times are microseconds since the epoch.

CREATE TABLE semel_records (
    id      BLOB    NOT NULL PRIMARY KEY,
    version INTEGER NOT NULL,
    reap_at INTEGER NOT NULL,
    open    INTEGER NOT NULL,  -- in progress or in doubt
    body    BLOB    NOT NULL
);

CREATE INDEX semel_records_reap_at ON semel_records (reap_at);
CREATE INDEX semel_records_open ON semel_records (id) WHERE open;

CREATE TABLE semel_notes (
    name  TEXT NOT NULL PRIMARY KEY,
    value TEXT NOT NULL
);

INSERT INTO semel_notes VALUES ('identity', lower(hex(randomblob(16))));
