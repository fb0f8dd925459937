"""What the database store must say differently to each kind of server."""

import math
from typing import Any

from django.db import Error

# A server ends the transaction of a worker that has been silent this long, and frees its rows.
_SILENT_SECONDS = 5


class Dialect:
    """Standard SQL, which has no way to bound a wait for a lock."""

    begin = "START TRANSACTION"
    max_bytes = 500_000_000  # the largest state of one counter
    row_wait = 1.0  # seconds that a statement waits for another worker's rows
    # For each cap on connections: the most that it allows, and how many are in use.
    connection_caps = ""
    # Whether the table is of a kind that can lock its rows, and can tell all keys apart.
    table_is_sound = ""
    on_connect = ""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        """The OPTIONS of our own connections."""
        return given

    def bounded(self, sql: str) -> str:
        """A statement outside a transaction, made to fail if the table stays locked."""
        return sql

    def is_contention(self, error: Error) -> bool:
        """Whether the error is a deadlock, or a wait for a lock that took too long."""
        return False

    def is_full(self, error: Error) -> bool:
        """Whether the server refused to connect because it has too many connections."""
        return False


class PostgreSQL(Dialect):
    connection_caps = """
        SELECT current_setting('max_connections')::int, sum(numbackends) FROM pg_stat_database
        UNION ALL
        SELECT rolconnlimit, (SELECT count(*) FROM pg_stat_activity WHERE usename = rolname)
        FROM pg_roles WHERE rolname = session_user
        UNION ALL
        SELECT datconnlimit, pg_stat_get_db_numbackends(oid)
        FROM pg_database WHERE datname = current_database()
    """

    def __init__(self, timeout: float) -> None:
        super().__init__(timeout)
        self.row_wait, self._milliseconds = timeout, math.ceil(timeout * 1000)
        # LOCAL, because behind a pooler the session is not ours alone. `lock_timeout` would not do
        # here: it starts anew for each worker that is ahead in the queue for a row.
        self.begin = (
            "START TRANSACTION ISOLATION LEVEL READ COMMITTED; "
            f"SET LOCAL statement_timeout = {self._milliseconds}; "
            f"SET LOCAL idle_in_transaction_session_timeout = '{_SILENT_SECONDS}s'"
        )

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        # Requests can empty the project's pool, and so could we. Binding on the server would
        # forbid several statements in one round trip.
        kept = {k: v for k, v in given.items() if k not in ("pool", "server_side_binding")}
        # These free a thread whose server has vanished, as one does in a failover.
        vanished = {"keepalives_idle": 5, "keepalives_interval": 1, "tcp_user_timeout": 10_000}
        return {**vanished, **kept, "connect_timeout": math.ceil(self.timeout) + 1}

    def bounded(self, sql: str) -> str:
        return f"SET LOCAL lock_timeout = {self._milliseconds}; {sql}"

    def is_contention(self, error: Error) -> bool:
        state = getattr(getattr(error.__cause__, "diag", None), "sqlstate", None)
        return state in ("57014", "55P03", "40P01")  # statement timeout, lock timeout, deadlock

    def is_full(self, error: Error) -> bool:
        # libpq gives no code for a connection that it could not make.
        return any(words in str(error) for words in ("too many c", "remaining connection slots"))


class MySQL(Dialect):
    """MariaDB too. Both count their timeouts in whole seconds."""

    max_bytes = 7_000_000  # escaped, this still fits MariaDB's packet of 16 MB
    connection_caps = """
        SELECT @@max_connections, count(*) FROM information_schema.processlist
        UNION ALL
        SELECT @@max_user_connections, count(*) FROM information_schema.processlist
        WHERE user = substring_index(user(), '@', 1)
    """
    table_is_sound = """
        SELECT engine NOT IN ('MyISAM', 'Aria') AND collation_name LIKE '%%bin'
        FROM information_schema.tables
        JOIN information_schema.columns USING (table_schema, table_name)
        WHERE table_schema = database() AND table_name = %s AND column_name = 'name'
    """

    def __init__(self, timeout: float) -> None:
        super().__init__(timeout)
        self.on_connect = (
            f"SET SESSION innodb_lock_wait_timeout = {self.row_wait:.0f}, "
            f"lock_wait_timeout = {math.ceil(timeout)}, wait_timeout = {_SILENT_SECONDS}"
        )

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        seconds = math.ceil(self.timeout + self.row_wait)
        return {**given, **{f"{kind}_timeout": seconds for kind in ("connect", "read", "write")}}

    def is_contention(self, error: Error) -> bool:
        return error.args[0] in (1205, 1213, 1020)  # lock wait, deadlock, changed since last read

    def is_full(self, error: Error) -> bool:
        return error.args[0] in (1040, 1203, 1226)  # the server's cap, any user's, this user's


DIALECTS = {"postgresql": PostgreSQL, "mysql": MySQL}
