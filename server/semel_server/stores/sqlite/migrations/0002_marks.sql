-- Marks, by which a server proves that the file still holds what it acknowledged.

CREATE TABLE IF NOT EXISTS semel_marks (
    writer   INTEGER NOT NULL PRIMARY KEY,
    sequence INTEGER NOT NULL,
    at       INTEGER NOT NULL
);
