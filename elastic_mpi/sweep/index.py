"""Holds all rows, and what the output folder has for each, in a temporary SQLite database.

A million rows therefore take little memory, and no database lies on a shared file system.
"""

from __future__ import annotations

import enum
import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.sweep.attempt import SUCCEEDED, RowOutcome
from elastic_mpi.sweep.command import Command, Fingerprint
from elastic_mpi.sweep.folder import OutFolder, RowRecord
from elastic_mpi.sweep.rows import Row

PAGE = 2000


class RunReason(enum.StrEnum):
    """The reason why a row has to run. In the plan that `map` prints, the value follows a count."""

    NEW = "new or unfinished"
    FAILED_BEFORE = "failed before"
    CHANGED_VALUES = "changed"
    CHANGED_COMMAND = "with a changed command"
    CHANGED_PROGRAM = "with a changed program"
    CHANGED_TEMPLATE = "with a changed template"
    CHANGED_FILE = "with a changed file"
    EDITED_MEANWHILE = "with a file that changed during the run"
    OTHER_SURROUNDINGS = "made before other changes"
    REDONE = "to redo"


_REASON_BY_PART = {
    "command": RunReason.CHANGED_COMMAND,
    "program": RunReason.CHANGED_PROGRAM,
    "templates": RunReason.CHANGED_TEMPLATE,
}

# Without the types SQLite would not use its indexes between these tables. A record has a shelf
# while its folder is in earlier/, and an objection if its result may not be reused.
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE input (number INTEGER PRIMARY KEY, line, cells);
    CREATE TABLE rows (number INTEGER PRIMARY KEY, cells, fingerprint TEXT, outcome, is_done);
    CREATE TABLE records (
        folder TEXT UNIQUE, number INTEGER, fingerprint TEXT, outcome, is_done, shelf, objection
    );
    CREATE TABLE folders (number INTEGER PRIMARY KEY);
    CREATE TABLE amended (folder TEXT PRIMARY KEY, outcome);
    CREATE TABLE objections (folder TEXT PRIMARY KEY, objection);
"""
_PLACES = """
    CREATE TABLE places (record INTEGER PRIMARY KEY);
    INSERT INTO places SELECT rowid FROM records
        WHERE rowid IN (SELECT max(rowid) FROM records GROUP BY number)
            AND number IN folders AND shelf IS NULL;
    CREATE INDEX rows_by_fingerprint ON rows (fingerprint);
"""
# The third part of a fingerprint, from its 43rd character to its 62nd, is the program's.
_KEEPING_PROGRAMS = """
    CREATE TABLE kept AS
        SELECT records.rowid AS record, folder, records.outcome, min(rows.fingerprint) AS renewed
        FROM records JOIN rows ON rows.fingerprint
            BETWEEN substr(records.fingerprint, 1, 42) AND substr(records.fingerprint, 1, 42) || '~'
        WHERE records.rowid IN places AND records.is_done
            AND records.fingerprint NOT IN (SELECT fingerprint FROM rows)
            AND substr(rows.fingerprint, 63) = substr(records.fingerprint, 63)
        GROUP BY record;
    CREATE UNIQUE INDEX kept_by_record ON kept (record);
    UPDATE records SET fingerprint = (SELECT renewed FROM kept WHERE record = records.rowid)
        WHERE rowid IN (SELECT record FROM kept);
    INSERT INTO amended SELECT folder, outcome FROM kept;
"""
# A row keeps the result in its place if their fingerprints match. Any other result goes to the
# first row that has its fingerprint.
_MATCHING = """
    UPDATE records SET outcome = (SELECT outcome FROM amended WHERE folder = records.folder)
        WHERE folder IN (SELECT folder FROM amended);
    UPDATE records SET objection = (SELECT objection FROM objections WHERE folder = records.folder)
        WHERE folder IN (SELECT folder FROM objections);
    CREATE TABLE placed AS SELECT * FROM records WHERE rowid IN places;
    CREATE UNIQUE INDEX placed_by_number ON placed (number);
    UPDATE rows SET (outcome, is_done) = (
        SELECT outcome, is_done FROM placed WHERE number = rows.number
    ) WHERE (number, fingerprint) IN (
        SELECT number, fingerprint FROM placed WHERE objection IS NULL
    );
    CREATE TABLE displaced AS
        SELECT placed.* FROM placed LEFT JOIN rows USING (number) WHERE rows.outcome IS NULL;
    CREATE TABLE spare AS
        SELECT *, row_number() OVER (PARTITION BY fingerprint ORDER BY shelf, number) AS turn
        FROM (SELECT * FROM displaced UNION ALL SELECT * FROM records WHERE shelf IS NOT NULL)
        WHERE is_done AND objection IS NULL;
    CREATE INDEX spare_by_fingerprint ON spare (fingerprint, turn);
    CREATE TABLE moves AS
        SELECT wanted.number, fingerprint, spare.outcome, folder, wanted.outcome AS failure
        FROM (
            SELECT *, row_number() OVER (PARTITION BY fingerprint ORDER BY number) AS turn
            FROM rows WHERE NOT is_done AND fingerprint IN (SELECT fingerprint FROM spare)
        ) AS wanted JOIN spare USING (fingerprint, turn);
    CREATE UNIQUE INDEX moves_by_number ON moves (number);
    UPDATE rows SET is_done = 1, outcome = (SELECT outcome FROM moves WHERE number = rows.number)
        WHERE number IN (SELECT number FROM moves);
    CREATE TABLE outdated AS SELECT * FROM displaced WHERE folder NOT IN (SELECT folder FROM moves);
    CREATE INDEX outdated_by_number ON outdated (number);
    CREATE INDEX outdated_by_fingerprint ON outdated (fingerprint);
"""
_SHELVING = "UPDATE records SET shelf = ? WHERE folder = ?"


class RowEntry(NamedTuple):
    """A row of the input, with the outcome of its last attempt if it has one."""

    number: int
    cells: dict[str, str]
    fingerprint: Fingerprint
    outcome: RowOutcome | None


class Candidate(NamedTuple):
    """A stored result, with a row that has its fingerprint."""

    number: int
    cells: dict[str, str]
    outcome: RowOutcome
    is_in_place: bool


class Index:
    """The rows of one sweep. Call `fill`, `load`, `match` and `arrange`, in that order."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(_TABLES)
        self.columns: dict[str, None] = {}
        self.count = 0

    def close(self) -> None:
        self._db.close()

    def fill(self, rows: Iterable[Row], command: Command, source: str) -> None:
        """Read, check and fingerprint all rows. `source` names their origin in errors."""

        def as_read() -> Iterator[tuple[int, str]]:
            for line, cells in rows:
                self.columns.update(dict.fromkeys(cells))
                self.count += 1
                yield line, json.dumps(cells)

        def fingerprinted() -> Iterator[tuple[int, str, str]]:
            for number, line, cells in self._db.execute("SELECT * FROM input"):
                try:
                    values = command.values_of(json.loads(cells))
                except KeyError as error:
                    raise ElasticMPIError(
                        f"{source}, line {line}: it has no {error}, which the command uses."
                    ) from None
                yield number, cells, " ".join(command.fingerprint(number, values))

        self._db.executemany("INSERT INTO input (line, cells) VALUES (?, ?)", as_read())
        if not self.count:
            raise ElasticMPIError(
                f"{source} has no rows. A table needs a header, and rows below it."
            )
        command.bind_columns(self.columns)
        self._db.executemany("INSERT INTO rows VALUES (?, ?, ?, NULL, 0)", fingerprinted())
        self._db.execute("DROP TABLE input")

    def load(self, out: OutFolder) -> None:
        """Read which results the folder has. This changes nothing in it, and nor does `match`."""
        records = ((r.outcome.folder, r.row, *_as_columns(r)) for r in out.records())
        insert = "INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?, ?, NULL, NULL)"
        self._db.executemany(insert, records)
        self._db.executemany("INSERT INTO folders VALUES (?)", zip(out.numbers()))
        self._db.executemany(_SHELVING, out.earlier_folders())
        self._db.executescript(_PLACES)

    def attempts(self) -> Iterator[tuple[RowOutcome, bool]]:
        """Yield the outcome of each attempt that was ever accepted, and whether it is in place."""
        query = "SELECT outcome, rowid IN places FROM records"
        for outcome, is_in_place in self._db.execute(query):
            yield _DECODER.decode(outcome), bool(is_in_place)

    def outcomes(self) -> Iterator[RowOutcome]:
        """Yield the outcomes that the rows have now."""
        for (outcome,) in self._db.execute("SELECT outcome FROM rows WHERE outcome IS NOT NULL"):
            yield _DECODER.decode(outcome)

    def replaced_outcomes(self) -> Iterator[RowOutcome]:
        """Yield the stored outcomes that no row has now."""
        query = """
            SELECT outcome FROM records
            WHERE outcome NOT IN (SELECT outcome FROM rows WHERE outcome IS NOT NULL)
        """
        for (outcome,) in self._db.execute(query):
            yield _DECODER.decode(outcome)

    def keep_results_of_other_programs(self) -> None:
        """Let the results that are in place count for the program as it is now."""
        self._db.executescript(_KEEPING_PROGRAMS)

    def candidates(self) -> Iterator[Candidate]:
        """Yield the results that `match` would reuse. Each may get `object_to` or `amend`."""
        query = """
            SELECT rows.number, cells, records.outcome, records.rowid IN places
            FROM records JOIN rows ON rows.number = (
                SELECT number FROM rows WHERE fingerprint = records.fingerprint
            )
            WHERE records.is_done AND (records.rowid IN places OR shelf IS NOT NULL)
        """
        for number, cells, outcome, is_in_place in self._db.execute(query):
            yield Candidate(number, json.loads(cells), _DECODER.decode(outcome), bool(is_in_place))

    def object_to(self, outcome: RowOutcome, reason: RunReason) -> None:
        self._db.execute("INSERT INTO objections VALUES (?, ?)", (outcome.folder, reason.value))

    def amend(self, outcome: RowOutcome) -> None:
        """Replace the stored outcome of a result. `arrange` puts that into the journal."""
        encoded = msgspec.json.encode(outcome)
        self._db.execute("INSERT OR REPLACE INTO amended VALUES (?, ?)", (outcome.folder, encoded))

    def match(self) -> None:
        """Give each row the result that it can reuse, if there is one."""
        self._db.executescript(_MATCHING)

    def done(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM rows WHERE is_done").fetchone()[0])

    def arrange(self, out: OutFolder) -> None:
        """Move the folders as `match` has decided, so that each result is in its row's place."""
        amended = self._db.execute(
            "SELECT number, fingerprint, amended.outcome FROM placed JOIN amended USING (folder) "
            "WHERE objection IS NULL"
        )
        while page := amended.fetchmany(PAGE):
            out.journal([_as_record(*columns) for columns in page])
        for number, stored in self._db.execute(
            """
            SELECT number, outcome FROM displaced
            UNION ALL SELECT number, failure FROM moves WHERE failure IS NOT NULL
            UNION ALL SELECT number, NULL FROM folders JOIN rows USING (number)
                WHERE number NOT IN (SELECT number FROM placed)
            """
        ):
            outcome = _outcome(stored)
            shelf = out.vacate(number, outcome)
            if outcome:
                self._db.execute(_SHELVING, (shelf, outcome.folder))
        moves = self._db.execute(
            """
            SELECT shelf, moves.number, moves.fingerprint, moves.outcome
            FROM moves JOIN records USING (folder)
            """
        )
        while page := moves.fetchmany(PAGE):
            out.place([(_as_record(*columns), out.earlier / shelf) for shelf, *columns in page])

    def reasons(self) -> Counter[RunReason]:
        """Count the rows that have to run, by reason."""
        found = self._db.execute(
            """
            SELECT fingerprint, outcome IS NOT NULL, number IN (SELECT number FROM outdated), (
                SELECT fingerprint FROM outdated WHERE fingerprint
                BETWEEN substr(rows.fingerprint, 1, 21) AND substr(rows.fingerprint, 1, 21) || '~'
            ), (
                SELECT objection FROM outdated WHERE fingerprint = rows.fingerprint
            ) FROM rows WHERE NOT is_done
            """
        )
        return Counter(_reason(*facts) for facts in found)

    def outdated(self) -> int:
        """Count the results that belong to no row any more."""
        return int(self._db.execute("SELECT count(*) FROM outdated WHERE is_done").fetchone()[0])

    def entries(self, *, only_to_run: bool = False) -> Iterator[RowEntry]:
        """Yield the rows in order, a page at a time, so that outcomes may be recorded meanwhile."""
        query = (
            "SELECT * FROM rows WHERE number > ? AND NOT (is_done AND ?) ORDER BY number LIMIT ?"
        )
        number = 0
        while page := self._db.execute(query, (number, only_to_run, PAGE)).fetchall():
            for number, cells, fingerprint, outcome, _ in page:
                parts = Fingerprint(*fingerprint.split())
                yield RowEntry(number, json.loads(cells), parts, _outcome(outcome))

    def record(self, records: Iterable[RowRecord]) -> None:
        changes = ((*_as_columns(record)[1:], record.row) for record in records)
        self._db.executemany("UPDATE rows SET outcome = ?, is_done = ? WHERE number = ?", changes)


_DECODER = msgspec.json.Decoder(RowOutcome)


def _as_columns(record: RowRecord) -> tuple[str, bytes, bool]:
    outcome = record.outcome
    return " ".join(record.fingerprint), msgspec.json.encode(outcome), outcome.state == SUCCEEDED


def _as_record(number: int, fingerprint: str, outcome: bytes) -> RowRecord:
    return RowRecord(number, Fingerprint(*fingerprint.split()), _DECODER.decode(outcome))


def _outcome(stored: Any) -> RowOutcome | None:
    return None if stored is None else _DECODER.decode(stored)


def _reason(
    fingerprint: str, has_failed: bool, was_another: bool, alike: str | None, objection: str | None
) -> RunReason:
    """Say why a row has to run.

    `was_another` says that a different row had its number. `alike` is the fingerprint of an
    outdated result with the same values.
    """
    if objection and not has_failed:
        return RunReason(objection)
    if has_failed or alike == fingerprint:
        return RunReason.FAILED_BEFORE
    if alike:
        parts = zip(Fingerprint._fields, fingerprint.split(), alike.split(), strict=True)
        return next(_REASON_BY_PART[name] for name, now, then in parts if now != then)
    return RunReason.CHANGED_VALUES if was_another else RunReason.NEW
