"""Shows how durably a receipt was committed."""

from tests.support.postgres import Postgres

_SETUP = """
DO $$ BEGIN
    EXECUTE format('ALTER DATABASE %I SET synchronous_commit = off', current_database());
END $$;
CREATE TABLE durability (setting text);
CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO durability VALUES (current_setting('synchronous_commit'));
    RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER note AFTER INSERT OR UPDATE ON semel_receipts
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note()
"""


def note_durability(postgres: Postgres, url: str) -> None:
    """Turns a database's `synchronous_commit` off, and notes its value at each receipt's commit."""
    postgres.sql(_SETUP, url=url)
