-- The least that a durable first call asks of Postgres: two writes, each with its own commit.
\set id random(1, 4000000000000000000)
INSERT INTO calls (id) VALUES (:id);
UPDATE calls SET result = :result WHERE id = :id;
