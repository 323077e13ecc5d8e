"""A script fails, a file or a variable changes, and it runs again: what is computed again?

Each row has a folder of its own, which its code calls HERE. Between the runs the script gets a
comment, a job's log appears, and the row's `change` is made.
"""

import contextlib
import http.server
import json
import os
import shutil
import sqlite3
import sys
import textwrap
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import netCDF4
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr

PRELUDE = """
import glob, json, os, pathlib, sqlite3, subprocess, sys, tempfile
from concurrent.futures import ThreadPoolExecutor
from distributed import Client, Variable

SECOND = sys.argv[1] == "2"
client, futures = Client(scheduler_file="scheduler.json"), {}

def note(name):
    with open("starts", "a") as file: print(name, file=file)
    return 0

def read(path):
    with open(path) as file: return int(file.read())

def in_netcdf(path):
    import netCDF4
    with netCDF4.Dataset(path) as data: return int(data["v"][0])

def to_netcdf(path):
    import netCDF4
    with netCDF4.Dataset(path, "w") as data:
        data.createVariable("v", "i8", data.createDimension("x", 1))[:] = 1
"""
EPILOGUE = """
print("answers", json.dumps(client.gather(futures), default=int))
raise SystemError("so that its results stay")
"""


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(str(text))
    path.chmod(0o755)


def text_file(name):
    return lambda here, value: put(here / name, value)


def once(make):
    """Make the file for the first run, and leave it alone."""
    return lambda here, value: value == 1 and make(here, value)


def only_later(make):
    return lambda here, value: value == 2 and make(here, value)


def both(*makers):
    return lambda here, value: [make(here, value) for make in makers]


def netcdf_file(name):
    def make(here, value):
        (here / name).parent.mkdir(exist_ok=True)
        with netCDF4.Dataset(draft := here / "draft", "w") as data:
            data.createVariable("v", "i8", data.createDimension("x", 4))[:] = value
        draft.replace(here / name)

    return make


def parquet_file(name):
    def make(here, value):
        (path := here / name.format(value)).parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"v": [value]}), path)

    return make


def zarr_store(here, value):
    zarr.open_array(here / "z.zarr", mode="a", shape=(4,), chunks=(2,), dtype="i8")[:] = value


def xarray_store(here, value):
    if value == 1:
        xr.Dataset({"v": ("x", [1] * 4)}).chunk(x=2).to_zarr(here / "x.zarr", consolidated=False)
    zarr.open_group(here / "x.zarr")["v"][:] = value


def database(here, value):
    with contextlib.closing(sqlite3.connect(here / "db")) as db:
        db.executescript(
            f"drop table if exists t; create table t(v); insert into t values({value})"
        )


def link_to_twins(here, value):
    """The two files have one size and one date, as those from an archive may."""
    if value == 1:
        for number in (1, 2):
            put(twin := here / f"v{number}" / "in.txt", f"{number}{' ' * 2**19}")
            os.utime(twin, (1.7e9, 1.7e9))
    (here / "current").unlink(missing_ok=True)
    (here / "current").symlink_to(f"v{value}")


def script(name, body):
    return lambda here, value: put(here / name, "#!/bin/sh\n" + body.format(value))


def module(body):
    return once(lambda here, _: put(here.parent / f"{here.name}.py", textwrap.dedent(body)))


def remove(name):
    return only_later(lambda here, _: (here / name).unlink())


class Row(NamedTuple):
    """`code` is the body of a task, unless it sets `future`."""

    code: str
    make: Callable[[Path, int], object]
    answer: object  # of the second run
    runs: int  # in the second run
    check: Callable[[Path], object] = lambda _: True


def stale(code, make, answer=2, runs=1):
    return Row(code, make, answer, runs)


def reused(code, make=lambda *_: None, answer=1):
    return Row(code, make, answer, 0)


def four(code, make, runs=1, answer=5):
    """Four tasks run `code`, each with its own `n`. The change is to the one of n = 3."""
    body = textwrap.indent(textwrap.dedent(code), "    ")
    whole = f"def task(n):\n    note(NAME)\n{body}\n"
    whole += "future = client.submit(sum, client.map(task, range(4), key=NAME))"
    others = [once(make(n)) for n in range(3)] if make else []
    return Row(whole, both(*others, *([make(3)] if make else [])), answer, runs)


READ_ELSEWHERE = stale(
    """
    os.chdir(NAME)
    try: return read("in.txt")
    finally: os.chdir("..")
    """,
    text_file("in.txt"),
)
READS = {
    "a_constant": stale("return read('HERE/in.txt')", text_file("in.txt")),
    "a_name_from_a_file": stale(
        "return read(open('HERE/which').read())",
        both(lambda here, _: put(here / "which", here / "other"), text_file("other")),
    ),
    "pathlib": stale("return int((pathlib.Path(NAME) / 'in').read_text())", text_file("in")),
    "another_folder": READ_ELSEWHERE,
    "a_thread": stale(
        "return ThreadPoolExecutor().submit(read, NAME + '/IN'.lower()).result()",
        text_file("in"),
    ),
    "a_coroutine": stale(
        """
        async def task(): return note(NAME) + read(NAME + "/" + "IN".lower())
        future = client.submit(task)
        """,
        text_file("in"),
    ),
    "a_moved_link": stale("return read('HERE/current/in.txt')", link_to_twins),
    "a_resolved_link": stale("return read(os.path.realpath('HERE/current/in.txt'))", link_to_twins),
    "a_file_that_was_missing": stale(
        "return 1 + os.path.exists(os.path.join(NAME, 'OPT'.lower()))",
        only_later(text_file("opt")),
    ),
    "a_file_that_is_gone": stale(
        "return 2 - pathlib.Path(NAME, 'OPT'.lower()).is_file()",
        both(once(text_file("opt")), remove("opt")),
    ),
    "a_listing": stale("return len(os.listdir(NAME))", lambda here, n: put(here / str(n), "")),
    "a_glob": stale("return len(glob.glob('HERE/*.c'))", lambda here, n: put(here / f"{n}.c", "")),
    "a_glob_of_pathlib": stale(
        "return len(list(pathlib.Path(NAME).rglob('*.c')))",
        lambda here, n: put(here / "deep" / f"{n}.c", ""),
    ),
    "a_database": stale(
        """
        db = sqlite3.connect("file:HERE/db?mode=ro", uri=True)
        return db.execute("select v from t").fetchone()[0]
        """,
        database,
    ),
    "code_that_it_executes": stale(
        "import runpy; return runpy.run_path('HERE/config.py')['V']",
        lambda here, value: put(here / "config.py", f"V = {value}"),
    ),
    "a_module_from_a_path": stale(
        """
        import importlib.util
        spec = importlib.util.spec_from_file_location("plugin", "HERE/plugin.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.V
        """,
        lambda here, value: put(here / "plugin.py", f"V = {value}" + " " * value),
    ),
    "a_variable": stale("return int(os.environ['SCALE'])", lambda *_: None),
    "a_variable_in_a_copy": stale("return int(dict(os.environ)['SCALE'])", lambda *_: None),
    "a_variable_that_was_unset": stale("return int(os.getenv('LATER', 1))", lambda *_: None),
    "a_setting_of_dask": stale("import dask; return dask.config.get('my.scale')", lambda *_: None),
    "a_variable_at_import": stale(
        "import HERE; return HERE.V", module("import os; V = int(os.environ['SCALE'])")
    ),
    "a_file_at_import": four(
        "import HERE; return HERE.V",
        None,
        runs=4,
        answer=8,
    )._replace(
        make=both(module("V = int(open(__name__ + '/' + 'V'.lower()).read())"), text_file("v"))
    ),
    "a_cache_in_a_module": four("import HERE; return HERE.table()", None, 4, 8)._replace(
        make=both(
            module("""
            import functools
            @functools.cache
            def table(): return int(open(__name__ + "/" + "V".lower()).read())
            """),
            text_file("v"),
        )
    ),
    "the_network": stale(
        """
        import urllib.request
        return int(urllib.request.urlopen("http" + "://" + os.environ["SERVER"] + "/HERE/v").read())
        """,
        text_file("v"),
    ),
    "a_variable_of_dask": stale(
        """
        Variable(NAME).set(1 + SECOND)
        future = client.submit(lambda: note(NAME) + Variable(NAME).get())
        """,
        lambda *_: None,
    ),
    "a_process_of_its_own": stale(
        """
        reader, writer = os.pipe()
        if not (child := os.fork()):
            os.write(writer, open(NAME + "/" + "V".lower(), "rb").read())
            os._exit(0)
        os.waitpid(child, 0)
        return int(os.read(reader, 9))
        """,
        text_file("v"),
    ),
    "one_of_four": four("return read(f'HERE/{n}.txt')", lambda n: text_file(f"{n}.txt")),
    # These are no change.
    "a_file_that_is_saved_again": reused("return read('HERE/in')", lambda at, _: put(at / "in", 1)),
    "a_new_file_beside_it": reused(
        "return read(os.path.join(NAME, '1'))", lambda here, n: put(here / str(n), n)
    ),
    "a_glob_in_the_start_folder": reused("return len(glob.glob('*.json'))"),
    "common_constants": reused("return len('/'.join('a.b'.split('.'))) - len(__file__[:2])"),
    "the_path_of_its_script": reused("return pathlib.Path(__file__).resolve().is_file() + 0"),
    "an_unchanged_file_in_another_folder": READ_ELSEWHERE._replace(
        make=once(text_file("in.txt")), answer=1, runs=0
    ),
    "a_module_with_a_lazy_object": reused(
        "import HERE; return 1",
        module("""
        class Lazy:
            def __getattribute__(self, name): raise SystemError("not yet")
        LAZY = Lazy()
        """),
    ),
    "the_id_of_its_job": reused("return len(os.environ['JOB_ID'])"),
    "a_warning": reused("import warnings; warnings.warn('so its line is read'); return 1"),
    "temporary_files": reused(
        """
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as spill:
            spill.write(bytes(10**6)), spill.seek(0), spill.read()
            pathlib.Path(folder, "x").write_text("1")
            return read(os.path.join(folder, *os.listdir(folder)))
        """
    ),
    "a_copy_of_the_environment": reused("return int('HOME' in os.environ.copy())"),
    "a_log_of_logging": reused(
        """
        import logging
        logging.getLogger(NAME).addHandler(logging.FileHandler("HERE/run.log"))
        logging.getLogger(NAME).error("ran")
        return 1
        """,
        text_file("run.log"),
    ),
}

COMPILED = {
    "netcdf_in_a_global": stale(
        """
        PATH = "HERE/in.nc"
        future = client.submit(lambda: note(NAME) + in_netcdf(PATH))
        """,
        netcdf_file("in.nc"),
    ),
    "netcdf_in_a_module": stale(
        "import HERE; return in_netcdf(HERE.PATH)",
        both(module("PATH = __name__ + '/in.nc'"), netcdf_file("in.nc")),
    ),
    "netcdf_in_a_named_folder": stale(
        "return in_netcdf(f'HERE/{len([])}.nc')", netcdf_file("0.nc")
    ),
    "netcdf_that_nothing_names": stale(
        """
        def task(backwards): return note(NAME) + in_netcdf(backwards[::-1])
        future = client.submit(task, "HERE/in.nc"[::-1])
        """,
        netcdf_file("in.nc"),
    ),
    "netcdf_that_a_file_names": stale(
        """
        pathlib.Path("HERE/result").write_bytes(bytes(10**6))
        return in_netcdf(json.load(open("HERE/config.json"))["path"])
        """,
        both(
            lambda here, _: put(here / "config.json", json.dumps({"path": f"{here}/in.nc"})),
            netcdf_file("in.nc"),
        ),
    ),
    "netcdf_that_was_missing": stale(
        """
        try: return in_netcdf("HERE/in.nc")
        except OSError: return 1
        """,
        only_later(netcdf_file("in.nc")),
    ),
    "parquet_by_a_made_name": four(
        "import pyarrow.parquet as pq; return pq.read_table(f'HERE/{n}.parquet')['v'][0].as_py()",
        lambda n: parquet_file(f"{n}.parquet"),
        runs=4,
    ),
    "a_new_part_of_a_dataset": stale(
        "import pyarrow.parquet as pq; return len(pq.read_table('HERE/parts'))",
        parquet_file("parts/{}.parquet"),
    ),
    "from_zarr": stale(
        """
        import dask.array as da
        array = da.from_zarr("HERE/z.zarr")
        future = client.compute(array.map_blocks(lambda x: x + note(NAME), meta=array._meta).max())
        """,
        zarr_store,
        runs=2,
    ),
    "open_zarr": stale(
        """
        import xarray as xr
        array = xr.open_zarr("HERE/x.zarr", consolidated=False).v.data
        future = client.compute(array.map_blocks(lambda x: x + note(NAME), meta=array._meta).max())
        """,
        xarray_store,
        runs=2,
    ),
}
XARRAY = """
import xarray as xr
array = xr.open_mfdataset("HERE/*.nc", combine="nested", concat_dim="x").v.data
future = client.compute(array.map_blocks(lambda x: x + note(NAME), meta=array._meta).max())
"""
FRAME = """
import dask.dataframe as dd
column = dd.read_parquet("HERE/parts").v
future = client.compute(column.map_partitions(lambda v: v + note(NAME), meta=column._meta).sum())
"""
COMPILED |= {
    "xarray_changed": stale(XARRAY, both(once(netcdf_file("a.nc")), netcdf_file("b.nc")), runs=2),
    "xarray_unchanged": reused(XARRAY, once(both(netcdf_file("a.nc"), netcdf_file("b.nc")))),
    "a_whole_dataset_of_xarray": reused(
        """
        import xarray as xr
        data = xr.open_dataset("HERE/a.nc", chunks={}).assign_attrs(source="https://example.org/a")
        future = client.submit(lambda data: note(NAME) + int(data.v.max()), client.compute(data))
        """,
        once(netcdf_file("a.nc")),
    ),
    "zarr_unchanged": COMPILED["from_zarr"]._replace(make=once(zarr_store), answer=1, runs=0),
    "dataframe_unchanged": reused(FRAME, once(parquet_file("parts/0.parquet"))),
    "dataframe_changed": stale(FRAME, parquet_file("parts/0.parquet")),
    "netcdf_unchanged": reused("return in_netcdf(f'HERE/{len([])}.nc')", once(netcdf_file("0.nc"))),
}

PROGRAMS = {
    "a_program": stale("return int(subprocess.check_output('HERE/run'))", script("run", "echo {}")),
    "a_program_on_the_path": stale(
        "return int(subprocess.check_output('model'))", script("../bin/model", "echo {}")
    ),
    "a_word_of_a_command": stale(
        "return int(subprocess.check_output(['cat', NAME + '/' + 'IN'.lower()]))", text_file("in")
    ),
    "a_word_for_a_shell": stale("return int(os.popen('cat <HERE/in').read())", text_file("in")),
    "a_word_for_run_program": stale(
        """
        import elastic_mpi
        done = elastic_mpi.run_program(["cat", NAME + "/IN".lower()], capture_output=True)
        return int(done.stdout)
        """,
        text_file("in"),
    ),
    "a_file_that_its_script_names": stale(
        "return int(subprocess.check_output('HERE/run'))",
        both(script("run", "cat ${{0%/*}}/in.txt"), text_file("in.txt")),
    ),
    "a_variable_that_its_script_names": stale(
        "return int(subprocess.check_output('HERE/run'))", script("run", "echo $SCALE")
    ),
    "the_folder_of_a_program": stale(
        "return int(subprocess.check_output('cat i?', shell=True, cwd=NAME))", text_file("in")
    ),
    "a_pattern_for_a_shell": stale(
        "return int(os.popen('cat HERE/*.txt | wc -c').read())",
        lambda here, n: put(here / f"{n}.txt", n),
    ),
    "a_new_input_beside_its_output": stale(
        """
        subprocess.call("cat $(ls | grep csv) > all.sum", shell=True, cwd=NAME)
        return len(open("HERE/all.sum").read())
        """,
        lambda here, n: put(here / f"{n}.csv", n),
    ),
    "a_program_for_each_file": four(
        "return int(subprocess.check_output(['cat', f'HERE/{n}.txt']))",
        lambda n: text_file(f"{n}.txt"),
    ),
    "an_unchanged_program": reused(
        """
        import elastic_mpi
        elastic_mpi.run_program("echo ran >> HERE/shared; echo 1 > HERE/result", shell=True)
        return read("HERE/result")
        """,
        text_file("shared"),
    ),
}

WRITES = {
    "an_output_that_is_gone": four(
        "return pathlib.Path(NAME, f'{n}.txt').write_text('x')", None, answer=4
    )._replace(make=remove("3.txt"), check=lambda here: (here / "3.txt").exists()),
    "an_output_that_was_edited": stale(
        "pathlib.Path('HERE/draft').write_text('1'); os.replace('HERE/draft', 'HERE/x'); return 2",
        only_later(text_file("x")),
    )._replace(check=lambda here: (here / "x").read_text() == "1"),
    "an_output_of_compiled_code": four(
        "to_netcdf(f'HERE/{n}.nc'); return 1", None, answer=4
    )._replace(make=remove("3.nc"), check=lambda here: (here / "3.nc").exists()),
    "an_output_of_a_program": four(
        "return 1 + subprocess.call(['touch', f'HERE/{n}.done'])", None, answer=4
    )._replace(make=remove("3.done"), check=lambda here: (here / "3.done").exists()),
    "an_old_output_of_a_program": reused(
        "return 1 + subprocess.call(['cp', 'HERE/in', 'HERE/copy'])",
        once(both(text_file("in"), lambda here, _: put(here / "copy", "of an earlier run"))),
    ),
    "an_old_output_of_compiled_code": reused(
        "to_netcdf('HERE/out.nc'); return 1",
        once(netcdf_file("out.nc")),
    ),
    "a_table_that_the_script_empties": Row(
        """
        open("HERE/rows.csv", "w").close()
        def task():
            with open("HERE/rows.csv", "a") as file: return note(NAME) + file.write("1\\n")
        future = client.submit(task)
        """,
        lambda *_: None,
        2,
        1,
        lambda here: (here / "rows.csv").read_text() == "1\n",
    ),
    "a_store_that_the_script_empties": Row(
        """
        import zarr
        zarr.open_array("HERE/z", mode="w", shape=(4,), chunks=(1,), dtype="i8")
        def fill(store, n):
            zarr.open_array(store, mode="r+")[n] = 1
            return note(NAME)
        future = client.submit(sum, [client.submit(fill, "HERE/z", n) for n in range(4)])
        """,
        lambda *_: None,
        0,
        4,
        lambda here: zarr.open_array(here / "z")[:].sum() == 4,
    ),
    "a_table_that_all_add_to": four(
        "with open('HERE/rows.csv', 'a') as file: return file.write(str(n))", None, 0, 4
    )._replace(check=lambda here: len((here / "rows.csv").read_text()) == 4),
    "a_folder_that_all_write_to": four(
        """
        os.makedirs("HERE/out", exist_ok=True)
        return pathlib.Path("HERE/out", str(n)).write_text("x")
        """,
        None,
        0,
        4,
    )._replace(make=only_later(text_file("out/plot.png"))),
    "a_folder_that_a_later_stage_writes_to": reused(
        "return len({'out': 'HERE'})", text_file("summary")
    ),
}


@pytest.fixture
def server(pool):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=pool.folder)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def code_of(name, row):
    code = textwrap.dedent(row.code).strip("\n")
    if "future = " not in code:
        code = f"def task():\n    note(NAME)\n{textwrap.indent(code, '    ')}\n"
        code += "future = client.submit(task)"
    code = code.replace("note(NAME)", f"note('#{name}')")  # This text names no folder.
    code = code.replace("NAME", repr(name)).replace("HERE", name)
    return f"{code}\nfutures[{name!r}] = future; future.result()\n"


def run_twice(pool, server, rows):
    """Return the answer and the number of runs of each row in the second run, and the log."""
    coordinator = pool.coordinator("--resume")
    code = PRELUDE + "".join(code_of(*item) for item in rows.items()) + EPILOGUE
    for run in (1, 2):
        for name, row in rows.items():
            (pool.folder / name).mkdir(exist_ok=True)
            row.make(pool.folder / name, run)
        (pool.folder / "starts").write_text("")
        (pool.folder / f"slurm-{run}.out").write_text("started")
        (pool.folder / "sweep.py").write_text(f"# Run {run}\n" * run + code)
        (scratch := pool.folder / f"tmp{run}").mkdir()
        env = {"SCALE": str(run), "SERVER": server, "TMPDIR": str(scratch)}
        env |= {"PATH": f"{pool.folder}/bin:{os.environ['PATH']}", "DASK_MY__SCALE": str(run)}
        env |= {"JOB_ID": str(run)}
        env |= {"LATER": "2"} if run == 2 else {}
        section = pool.section(f"run{run}", 1, env=env)
        sweep = pool.processes.run("sweep", [sys.executable, "sweep.py", run])
        assert "SystemError: so that" in sweep.output
        section.kill_all()
        shutil.rmtree(scratch)
    answers = json.loads(sweep.output.partition("answers ")[2].splitlines()[0])
    starts = (pool.folder / "starts").read_text().split()
    return {name: (answers[name], starts.count(f"#{name}")) for name in rows}, coordinator.output


@pytest.mark.parametrize(
    ("rows", "reasons"),
    [
        pytest.param(READS, [], id="reads", marks=pytest.mark.core),
        pytest.param(COMPILED, ["no text of it names that file"], id="compiled"),
        pytest.param(PROGRAMS, ["the program model has changed since"], id="programs"),
        pytest.param(WRITES, ["do not find the output an_output_that_is_gone/3.txt"], id="writes"),
    ],
)
def test_what_is_computed_again(pool, server, rows, reasons):
    found, log = run_twice(pool, server, rows)
    assert found == {name: (row.answer, row.runs) for name, row in rows.items()}, log
    assert [name for name, row in rows.items() if not row.check(pool.folder / name)] == []
    assert [reason for reason in reasons if reason not in log] == []
