"""The output folder. Results gather in a hidden folder inside it, and move into place once all are whole."""

import filecmp
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from graphmill.profile.exports.copy_calls import UNJOURNALED
from graphmill.profile.exports.tables import Table, quoted, write_to_database
from graphmill.support.errors import InputError
from graphmill.support.files import not_ours, starts_with, write_failed
from graphmill.support.spreadsheets import Escaper

DATABASE = "cluster_analysis.db"
_BEGINNINGS = {"rank_steps.csv": b"rank,step,"} | dict.fromkeys(
    ["diagnosis.json", "comparison.json"], rb'\{"format": "graphmill'
)


class Output:
    """A context manager. A file or table that exists with other content is replaced only with `force`.

    Modes share one database, as in msprof-analyze, so new tables join those that are there.
    """

    def __init__(self, folder: Path, force: bool = False, verbatim: bool = False) -> None:
        self.folder, self._force, self.escaper = folder, force, Escaper(verbatim)
        self.files: list[str] = []
        self.staging = folder / f".partial-{os.getpid()}-{os.urandom(4).hex()}"
        self._database: sqlite3.Connection | None = None

    def __enter__(self) -> "Output":
        self._created = [folder for folder in (self.folder, *self.folder.parents) if not os.path.lexists(folder)]
        try:
            self.staging.mkdir(parents=True)
        except OSError as error:
            raise InputError(f"{write_failed(self.folder, error)} -o names the output folder.") from error
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            with self._writing():
                if self._database:
                    self._database.close()
                if error is None:
                    self._publish()
                    self.escaper.announce(self.folder)
                elif isinstance(error, (OSError, sqlite3.Error)):
                    raise error
        finally:
            try:
                self.staging.rmdir()
            except OSError:
                import shutil

                shutil.rmtree(self.staging, ignore_errors=True)
            for folder in self._created:
                with suppress(OSError):
                    folder.rmdir()  # Only if nothing was published.

    def file(self, name: str) -> Path:
        """Where to write the file that is to be `name` in the output folder."""
        self.files += [name] * (name not in self.files)
        (self.staging / name).parent.mkdir(exist_ok=True)
        return self.staging / name

    def write_text(self, name: str, text: str) -> None:
        self.file(name).write_bytes(text.encode(errors="replace"))

    def database_uri(self) -> str:
        return self.file(DATABASE).absolute().as_uri()

    def database(self) -> sqlite3.Connection:
        if self._database is None:
            self._database = sqlite3.connect(self.database_uri(), uri=True, isolation_level=None)
            self._database.executescript(UNJOURNALED)
        return self._database

    def add_table(self, table: Table) -> None:
        write_to_database(self.database(), table)

    def adopt_tables(self, source: sqlite3.Connection) -> None:
        """Copy the tables of a database that was filled on the side."""
        source.execute("ATTACH ? AS target", [self.database_uri()])
        source.executescript("PRAGMA target.journal_mode=OFF; PRAGMA target.synchronous=OFF")
        for name, schema in source.execute("SELECT name, sql FROM main.sqlite_master").fetchall():
            source.execute(schema.replace("CREATE TABLE ", "CREATE TABLE target.", 1))
            source.execute(f"INSERT INTO target.{quoted(name)} SELECT * FROM main.{quoted(name)}")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise write_failed(self.folder, error) from error
        except sqlite3.Error as error:
            raise InputError(
                f"{self.folder / DATABASE}: cannot be written: {error}. Make room, close what has it open, or choose "
                "another folder with -o."
            ) from error

    def _publish(self) -> None:
        existing = [name for name in self.files if os.path.lexists(self.folder / name)]
        for name in existing:
            old, new = self.folder / name, self.staging / name
            if old.is_dir():
                raise InputError(
                    f"{old}: is a folder, where a result belongs. Move it, or choose another folder with -o."
                )
            if not _is_a_result(name, old):
                raise not_ours(old)
            if not (self._force or _is_database(old) or (old.is_file() and filecmp.cmp(old, new, shallow=False))):
                raise self._in_the_way(str(old))
        merge = DATABASE in existing and _is_database(self.folder / DATABASE)
        if merge:
            self._merge_tables()
        for name in self.files:
            if not (merge and name == DATABASE):
                (self.folder / name).parent.mkdir(exist_ok=True)
                (self.staging / name).replace(self.folder / name)

    def _merge_tables(self) -> None:
        """In one transaction, which also keeps out another analysis that writes here at the same time."""
        with closing(sqlite3.connect(self.folder / DATABASE, timeout=60, isolation_level=None)) as db:
            db.execute("ATTACH ? AS new", [str(self.staging / DATABASE)])
            db.execute("BEGIN IMMEDIATE")
            present = {name.lower() for (name,) in db.execute("SELECT name FROM main.sqlite_master")}
            for name, schema in db.execute("SELECT name, sql FROM new.sqlite_master").fetchall():
                if name.lower() in present and not self._force:
                    if not _same_rows(db, quoted(name)):
                        raise self._in_the_way(f"{self.folder / DATABASE}, table {name}")
                    continue
                db.execute(f"DROP TABLE IF EXISTS main.{quoted(name)}")
                db.execute(schema)
                db.execute(f"INSERT INTO main.{quoted(name)} SELECT * FROM new.{quoted(name)}")
            db.execute("COMMIT")

    def _in_the_way(self, place: str) -> InputError:
        return InputError(
            f"{place}: already exists, and differs from this result. Use --force to replace it, or -o to choose "
            "another folder."
        )


def _is_a_result(name: str, path: Path) -> bool:
    """msprof-analyze's names tell that by themselves. The report's could be anyone's, so its files are looked at."""
    if name.endswith(".html"):
        from graphmill.pages.blocks import is_page

        return is_page(path)
    return name not in _BEGINNINGS or starts_with(path, _BEGINNINGS[name])


def _is_database(path: Path) -> bool:
    """A link does not count: writing through it would leave the output folder."""
    if path.name != DATABASE or path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def _same_rows(db: sqlite3.Connection, table: str) -> bool:
    old, new = f"main.{table}", f"new.{table}"
    with suppress(sqlite3.OperationalError):  # The columns differ.
        same_count = f"(SELECT count(*) FROM {old}) = (SELECT count(*) FROM {new})"
        none_new = f"NOT EXISTS (SELECT * FROM {new} EXCEPT SELECT * FROM {old})"
        return bool(db.execute(f"SELECT {same_count} AND {none_new}").fetchone()[0])
    return False
