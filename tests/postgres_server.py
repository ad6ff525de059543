"""A throwaway Postgres cluster on a free loopback port, for tests, scripts and benchmarks.

with PostgresServer() as server:
    url = server.create_database()
"""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psycopg

USER, PASSWORD = "salvor", "throwaway-secret"
# Neither Postgres nor PgBouncer will run as root.
_ACCOUNT = {"user": "postgres", "group": "postgres"} if os.geteuid() == 0 else {}


def find_binaries():
    """The folder that holds `initdb` and `postgres`, or None."""
    packaged = sorted(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3])
    )
    initdb = shutil.which("initdb") or (packaged and packaged[-1])
    return Path(initdb).resolve().parent if initdb else None


def find_pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


@contextmanager
def reserved_port():
    """A port that refuses connections until a server takes it, and that nobody gets by chance."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # Only Linux lets a server bind beside the holder.
            holder.close()
        yield port


def url_for(port, database):
    return f"postgresql://{USER}:{PASSWORD}@127.0.0.1:{port}/{database}"


def execute(url, query, *values):
    """The rows of one statement."""
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query, values or None)
        return cursor.fetchall() if cursor.description else []


class PostgresServer:
    """Keywords are server settings. With none, commits are synced as in production."""

    def __init__(self, **settings):
        self._stack = ExitStack()
        self._settings = settings
        self._names = itertools.count()
        self._process = None

    def __enter__(self):
        self._binaries = find_binaries()
        if self._binaries is None:
            raise RuntimeError("Postgres is not installed: apt-get install postgresql")
        self.folder = Path(tempfile.mkdtemp(prefix="salvor-postgres-"))
        try:
            self.port = self._stack.enter_context(reserved_port())
            (self.folder / "password").write_text(PASSWORD)
            if _ACCOUNT:
                shutil.chown(self.folder, **_ACCOUNT)
            options = f"-D data -U {USER} --pwfile password -A md5 -E UTF8 --no-locale --no-sync"
            if self._spawn(self._binaries / "initdb", *options.split()).wait():
                raise RuntimeError(f"initdb failed:\n{self.log()}")
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        self._stack.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            **self._settings,
        }
        options = (f"--{name}={value}" for name, value in settings.items())
        self._process = self._spawn(self._binaries / "postgres", "-D", "data", *options)
        self._await_ready(self._process, self.url())

    def stop(self):
        """Shut down in good order, ending every session."""
        self._end(signal.SIGINT)

    def kill(self):
        """End at once with nothing written out, so that the next start recovers from the WAL."""
        self._end(signal.SIGQUIT)

    def restart(self):
        self.stop()
        self.start()

    def url(self, database="postgres"):
        return url_for(self.port, database)

    def create_database(self):
        name = f"store_{next(self._names)}"
        execute(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, url):
        execute(self.url(), f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def log(self):
        return (self.folder / "log").read_text()

    @contextmanager
    def pooler(self, pool_size=3):
        """Run PgBouncer in transaction mode. Yields a function from a URL to its pooled twin."""
        port = self._stack.enter_context(reserved_port())
        (self.folder / "users").write_text(f'"{USER}" "{PASSWORD}"\n')
        (self.folder / f"{port}.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = md5\nauth_file = users\npool_mode = transaction\n"
            f"default_pool_size = {pool_size}\nserver_login_retry = 1\n"
        )
        process = self._spawn(find_pgbouncer(), f"{port}.ini")
        try:
            self._await_ready(process, url_for(port, "postgres"))
            yield lambda url: url_for(port, url.rpartition("/")[2])
        finally:
            process.kill()
            process.wait()

    def _spawn(self, *command):
        with (self.folder / "log").open("a") as log:
            return subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, **_ACCOUNT)

    def _await_ready(self, process, url):
        give_up_at = time.monotonic() + 120
        while process.poll() is None and time.monotonic() < give_up_at:
            with suppress(psycopg.OperationalError):
                execute(f"{url}?connect_timeout=5", "SELECT 1")
                return
            time.sleep(0.03)
        raise RuntimeError(f"{process.args[0]} did not start:\n{self.log()[-3000:]}")

    def _end(self, how):
        if self._process is not None:
            self._process.send_signal(how)
            self._process.wait()
            self._process = None
