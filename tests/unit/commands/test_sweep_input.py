"""Tests what `map` makes of tables and commands, as `--dry-run` prints it."""

import shlex
from pathlib import Path

import pytest

from elastic_mpi.cli.main import run

CLEAN = [["a b", "1e3"], ['x,"y";\tz\nw', "-2"], ["é{re}", ""]]
QUOTED = '"x,""y"";\tz\nw"'
TABLE = f"mesh,re\na b,1e3\n{QUOTED},-2\né{{re}},\n"


@pytest.fixture
def dry_run(tmp_path, monkeypatch, capfd):
    """Give a function that returns the arguments of each command, or else the error message."""
    monkeypatch.chdir(tmp_path)

    def call(content, *command, name="cases.csv", flags=()):
        if content is not None:
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        rows = [] if content is None else [name]
        code = run(
            ["map", *rows, *flags, "--dry-run", "--", *(command or ["echo", "{mesh}", "{re}"])]
        )
        out, err = capfd.readouterr()
        assert not Path("results").exists() and code in (0, 2)
        if code:
            return err
        return [shlex.split(line) for line in f"\n{out}".split("\necho")[1:]]

    return call


@pytest.mark.parametrize(
    "saved",
    [
        TABLE,
        f"\ufeff{TABLE}".replace("\n", "\r\n"),
        TABLE.replace("\n", "\r").rstrip(),
        f"mesh;re\na b;1e3\n{QUOTED};-2\né{{re}};\n",
        f"sep=|\nmesh|re\na b|1e3\n{QUOTED}|-2\né{{re}}|\n",
        f"mesh\tre\na b\t1e3\n{QUOTED}\t-2\né{{re}}\t\n",
        f"\n,,\nmesh,re,\n\na b,1e3,\n,,\n{QUOTED},-2,\n \né{{re}},,\n\n",
        f" mesh , re \n a b , 1e3\n {QUOTED}, -2 \né{{re}} , \n",
        f',"re","mesh"\n0,1e3,a b\n1,-2,{QUOTED}\n2,,é{{re}}\n',
    ],
)
def test_a_table_as_people_save_it(dry_run, saved):
    assert dry_run(saved) == dry_run(saved, name="cases.txt") == CLEAN


def test_other_sources_of_rows(dry_run):
    objects = '{"mesh": "a b", "re": 1e3}\r\n\n{"re": [1, null], "mesh": true, "x": 0}'
    for name in ("cases.jsonl", "cases"):
        assert dry_run(objects, name=name) == [["a b", "1e3"], ["true", "[1, null]"]]
    lines = dry_run("a, b\r\n\n {c}\n", "echo", "{}", "{row}:{line}", name="list.txt")
    assert lines == [["a, b", "1:a, b"], [" {c}", "2: {c}"]]
    grid = dry_run(None, flags=["--grid", "re=1,2", "mesh=a,b"])
    assert grid == [["a", "1"], ["b", "1"], ["a", "2"], ["b", "2"]]


def test_braces_that_are_not_columns_stay(dry_run):
    own = ["{print $1}", "${HOME}", "{}", "x{2,3}", '{"a": {"b": 1}}']
    assert dry_run("re\n5\n", "echo", *own, '{"re":{re}}', "{{re}}{{other}}") == [
        [*own, '{"re":5}', "{re}{other}"]
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("mesh,re\na,1\nb,1,5\n", "line 3: it has 3 values, and the header has 2"),
        ('mesh,re\n"a\nb",1\n\nc\n', "line 5: it has 1 value"),
        ('mesh,re\na,1\n"b,2\nc,3\n', "line 3: the table cannot be read from here"),
        ("mesh,re, mesh\n", "line 1: the header has 'mesh' twice"),
        ("mesh,re\né,1\n".encode("cp1252"), "line 2: this is not UTF-8"),
        (TABLE.encode("utf-16"), "line 1: this is not UTF-8"),
        ("mesh,re\n", "has no rows"),
        (",,\n", "has no rows"),
        ("Mesh,re\na,1\n", "{mesh}, which is not a column. Did you mean {Mesh}?"),
    ],
)
def test_a_bad_table_is_refused_with_the_line_and_the_cause(dry_run, content, words):
    assert words in dry_run(content)


def test_other_refusals(dry_run):
    objects = '{"mesh": 1, "re": 2}\n{"mesh": 1}\n'
    assert "line 2: it has no 're'" in dry_run(objects, name="cases.jsonl")
    assert "line 1: this is not JSON" in dry_run("[\n{}]", name="cases.json")
    assert "{re:.2f}, which is not a column" in dry_run(TABLE, "echo", "{re:.2f}")
    assert "Rename the column" in dry_run("dir\nx\n", "echo", "{dir}")
    assert "There is no program 'nowhere'" in dry_run("p\necho\nnowhere\n", "{p}")
    Path("model").write_bytes(b"#!/bin/sh\r\n{oops}")
    assert "chmod +x ./model" in dry_run(TABLE, "./model")
    Path("model").chmod(0o755)
    assert "carriage return" in dry_run(TABLE, "./model")
    assert "The template model has {oops}" in dry_run(TABLE, flags=["--template", "model"])
    assert "not a name with values" in dry_run(None, flags=["--grid", "re=1,", "2"])
