"""What a rank sends of its tasks' output, and how the coordinator stores and finds it."""

import asyncio

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic_mpi.core.pool.attempts import Place
from elastic_mpi.core.pool.messages import Excerpt, Printed
from elastic_mpi.core.supervision.excerpts import BACKLOG, HEAD, TAIL, TRICKLE, Excerpts
from elastic_mpi.store.journal import output_log
from elastic_mpi.store.journal.output_log import OutputLog, read_output
from elastic_mpi.store.journal.output_search import find_output

ONE, TWO = ((1, "one"),), ((2, "two"),)


def take_all(excerpts, running=(), now=0, **options):
    return [e for some in iter(lambda: excerpts.take(running, now, **options), []) for e in some]


@given(st.lists(st.integers(0, 2 * HEAD), max_size=8))
def test_an_attempt_gives_its_start_its_end_and_a_true_count_of_the_rest(sizes):
    excerpts, taken = Excerpts(), []
    pieces = [chr(ord("a") + number) * size for number, size in enumerate(sizes)]
    for piece in pieces:
        excerpts.add(ONE, piece, 0)
        taken += take_all(excerpts, running=[1])
    taken += take_all(excerpts)
    whole = "".join(pieces)
    assert "".join(e.text for e in taken) == whole[:HEAD] + whole[HEAD:][-TAIL:]
    assert sum(len(e.text) + e.omitted for e in taken) == len(whole)
    assert not excerpts


def test_a_flood_pushes_out_no_other_task_and_its_end_goes_when_asked_for():
    excerpts = Excerpts()
    excerpts.add(TWO, "rare\n", 0)
    for _ in range(1000):
        excerpts.add(ONE, "x" * 10_000, 0)
    excerpts.add(ONE, "last\n", 0)
    assert [len(e.text) for e in take_all(excerpts, [1, 2])] == [5, HEAD]
    [end] = take_all(excerpts, [1, 2], flush=True)
    assert end.text.endswith("xlast\n") and end.omitted == 10_000_005 - HEAD - TAIL


def test_a_long_task_that_prints_slowly_loses_nothing():
    excerpts, taken, line = Excerpts(), [], "x" * 60 * TRICKLE
    for now in range(0, 86_400, 60):
        excerpts.add(ONE, line, now)
        taken += take_all(excerpts, [1], now)
    assert [e.text for e in taken] == [line] * 1440


def test_without_a_coordinator_the_oldest_output_goes_and_is_counted():
    excerpts = Excerpts()
    for run_id in range(100):
        excerpts.add(((run_id, "key"),), "\U0001f600" * HEAD, 0)
    messages = list(iter(lambda: excerpts.take((), 0), []))
    assert max(len(msgspec.msgpack.encode(message)) for message in messages) < 2**20
    dropped, *kept = (excerpt for message in messages for excerpt in message)
    assert kept[-1].writers == ((99, "key"),) and len(kept) * HEAD <= BACKLOG
    assert dropped.omitted == (100 - len(kept)) * HEAD


def store(run, *printed):
    """Store excerpts, each given as a section, a key and a text. Return the warnings."""

    async def write():
        log = OutputLog(run, lambda _topic, text: warnings.append(text))
        for section, key, text in printed:
            log.add(Place(section, 0, "node"), Printed((Excerpt(((1, key),), text),)))
            await log.after_writing(lambda: None)
            log.tick()
        await log.close()

    warnings = []
    asyncio.run(write())
    return warnings


def test_a_run_keeps_its_newest_output_in_two_private_files(tmp_path, monkeypatch):
    monkeypatch.setattr(output_log, "FILE_BYTES", 2000)
    assert store(tmp_path, *(("s", f"k{n}", str(n)) for n in range(200))) == []
    files = [path.stat() for path in tmp_path.iterdir()]
    assert [(file.st_size <= 2000, file.st_mode & 0o077) for file in files] == [(True, 0)] * 2
    numbers = [int(entry.excerpt.text) for entry in read_output(tmp_path)]
    assert len(numbers) > 15 and numbers == list(range(200 - len(numbers), 200))


def test_only_the_last_three_runs_keep_their_output(tmp_path):
    for name in "12345":
        (tmp_path / name).mkdir()
        (tmp_path / name / "other").touch()
        store(tmp_path / name, ("s", "k", name))
    assert sorted(path.parent.name for path in tmp_path.glob("*/output*")) == list("345")
    assert len(list(tmp_path.glob("*/other"))) == 5


def test_output_that_cannot_be_written_is_said(tmp_path):
    [warning] = store(tmp_path / "removed", ("s", "k", "text"))
    assert "No such file or directory. The jobs' own logs have all of it." in warning


def test_a_torn_line_costs_only_itself(tmp_path):
    store(tmp_path, ("s", "k", "first"), ("s", "k", "second"))
    path = tmp_path / output_log.NEWER
    path.write_bytes(path.read_bytes()[:-10])
    assert [entry.excerpt.text for entry in read_output(tmp_path)] == ["first"]


@pytest.mark.parametrize(
    ("subject", "sections", "keys", "texts"),
    [
        ("fit-1", [], ["fit-1"], ["a", "d"]),
        ("fit", [], ["fit-1", "fit-12"], []),
        ("12", [], ["fit-12"], ["b"]),
        ("('refit', 0)", [], ["('refit', 0)"], ["c"]),
        (".*", [], [], []),
        ("t", ["t"], [], ["c", "d"]),
    ],
)
def test_a_whole_key_wins_over_a_start_and_that_over_a_part(
    tmp_path, subject, sections, keys, texts
):
    printers = [("s", "fit-1"), ("s", "fit-12"), ("t", "('refit', 0)"), ("t", "fit-1")]
    store(tmp_path, *((*printer, text) for printer, text in zip(printers, "abcd", strict=True)))
    found = find_output(tmp_path, subject, sections)
    assert (found.keys, [entry.excerpt.text for entry in found.entries]) == (keys, texts)
