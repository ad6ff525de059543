"""Bringing a database to the current format. Any number of processes may try at once."""

from importlib.resources import files

from psycopg import errors, sql

from salvor_core.specs import StoreError

from .connections import Address, Connection, Connections

# The scripts that lead to each format in turn. A released script is never edited.
_STEPS = [
    ("1_tables.sql", "1_drivers.sql", "1_runs.sql"),
    ("2_drivers.sql", "2_replication.sql", "2_text.sql"),
]
FORMAT = len(_STEPS)

# It names the space of two-part advisory locks that are Salvor's. 0 to 63 are for claims.
SCHEMA_LOCK = "pg_advisory_xact_lock(1935764598, -1)"

_DESCRIBE = """SELECT version, current_setting('transaction_isolation'), identity || '-' ||
    (SELECT oid FROM pg_database WHERE datname = current_database()) FROM salvor.format"""

# One statement, so that a process which freezes half way cannot keep the lock. It takes every step
# at once, because a database that publishes its tables cannot update `format` as format 1 left it.
_UPGRADE = f"""
DECLARE
    found_version integer := 0;
BEGIN
    PERFORM {SCHEMA_LOCK};
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'salvor') THEN
        CREATE SCHEMA salvor;
    ELSIF EXISTS (SELECT FROM pg_tables WHERE schemaname = 'salvor' AND tablename = 'format') THEN
        SELECT version INTO found_version FROM salvor.format;
    END IF;
    IF found_version = {{version}} THEN
        EXECUTE {{script}};
        UPDATE salvor.format SET version = {FORMAT};
    END IF;
END"""


async def migrate(connections: Connections) -> str:
    """Create or upgrade the schema, and return the store's unique identity."""
    where = f"The store at {connections.address}"

    async def migrate(connection: Connection) -> str:
        version, isolation, identity = await _describe(connection)
        if isolation != "read committed":
            raise StoreError(
                f"{where} runs transactions at {isolation}, and Salvor needs read committed. Set"
                " default_transaction_isolation to that for its role or database."
            )
        if version > FORMAT:
            raise StoreError(
                f"{where} has format {version}, and this Salvor knows formats up to {FORMAT}."
                " Upgrade salvor-core."
            )
        if version == FORMAT:
            return identity
        names = [name for step in _STEPS[version:] for name in step]
        script = "".join((files(__package__) / "sql" / name).read_text() for name in names)
        await run_block(connection, sql.SQL(_UPGRADE).format(version=version, script=script))
        return await migrate(connection)

    return await connections.use(migrate)


async def identify(address: Address) -> str:
    """The store's identity, or nothing if there is no store. This changes nothing."""
    connections = Connections(address, 1)
    try:
        return (await connections.use(_describe))[2]
    finally:
        await connections.close()


async def run_block(connection: Connection, block: sql.Composed) -> None:
    await connection.execute(sql.SQL("DO {}").format(block.as_string(connection)))


async def _describe(connection: Connection) -> tuple[int, str, str]:
    try:
        cursor = await connection.execute(_DESCRIBE)
    except errors.UndefinedTable:
        cursor = await connection.execute("SELECT 0, current_setting('transaction_isolation'), ''")
    version, isolation, identity = (await cursor.fetchall())[0]
    return version, isolation, identity
