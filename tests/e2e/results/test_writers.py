"""Dask's own writers give the right file, though a worker is killed in the middle of a write."""

import contextlib
import gzip
import os
import resource
import signal
import sqlite3

import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from harness.waiting import wait_until

from elastic_mpi import ElasticMPIError

TABLE = pd.DataFrame({"x": np.arange(60_000), "y": np.arange(60_000) % 7})
MATRIX = np.random.default_rng(0).random((600, 800))


def frame():
    return dd.from_pandas(TABLE, npartitions=6)


def dataset(**encoding):
    data = xr.Dataset({"v": (("t", "x"), da.from_array(MATRIX, chunks=(100, -1)))})
    data.v.encoding |= encoding
    return data


def check_table(found, expected=TABLE):
    pd.testing.assert_frame_equal(found.reset_index(drop=True), expected.reset_index(drop=True))


def check_netcdf(path):
    with xr.open_dataset(path) as data:
        np.testing.assert_array_equal(data.v, MATRIX)


def single_csv(out, name="all.csv", **options):
    frame().to_csv(out / name, single_file=True, index=False, **options)
    check_table(pd.read_csv(out / name))


def appended_csv(out):
    TABLE[:5].to_csv(out / "all.csv", index=False)
    frame().to_csv(out / "all.csv", single_file=True, index=False, mode="a", header=False)
    check_table(pd.read_csv(out / "all.csv"), pd.concat([TABLE[:5], TABLE]))


def csv_parts(out, **options):
    names = frame().to_csv(str(out / "*.csv"), index=False, **options)
    assert set(map(type, names)) == {str}
    check_table(pd.concat(map(pd.read_csv, sorted(out.iterdir()))))


def parquet(out):
    frame().to_parquet(out, write_index=False)
    check_table(pd.read_parquet(out))


def zarr(out):
    dataset().to_zarr(out / "v.zarr", consolidated=False)
    np.testing.assert_array_equal(xr.open_zarr(out / "v.zarr", consolidated=False).v, MATRIX)


def netcdf(out, **encoding):
    dataset(**encoding).to_netcdf(out / "v.nc")
    check_netcdf(out / "v.nc")
    wait_until(lambda: os.listdir(out) == ["v.nc"], "the undo log to go")


def textfiles(out):
    db.range(60_000, npartitions=6).map(str).to_textfiles(str(out / "*.gz"))
    lines = b"\n".join(gzip.decompress(path.read_bytes()) for path in sorted(out.iterdir())).split()
    assert list(map(int, lines)) == list(range(60_000))


WRITERS = {  # with the size of a file at which the worker is killed
    "one csv": (single_csv, 250_000),
    "one gzipped csv": (lambda out: single_csv(out, "all.csv.gz", compression="gzip"), 80_000),
    "appended csv": (appended_csv, 30_000),
    "csv parts": (csv_parts, 30_000),
    "new csv parts": (lambda out: csv_parts(out, mode="x"), 30_000),
    "parquet": (parquet, 30_000),
    "zarr": (zarr, 100_000),
    "netcdf": (netcdf, 2_000_000),
    "compressed netcdf": (lambda out: netcdf(out, zlib=True, chunksizes=(70, 100)), 2_000_000),
    "textfiles": (textfiles, 15_000),
}


def die_at(size):
    """The kernel lets a write get as far as this size, and then kills the process."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("name", WRITERS)
def test_a_writer_survives_a_kill_in_mid_write(pool, tmp_path, name):
    write_and_check, size = WRITERS[name]
    pool.coordinator()
    pool.section("one", 1)
    client = pool.client(1)
    before = client.run(os.getpid)
    client.run(die_at, size)
    (out := tmp_path / "out").mkdir()
    write_and_check(out)
    assert client.run(os.getpid) != before


def test_rows_are_never_added_to_a_table_twice(pool, tmp_path):
    pool.coordinator()
    pool.section("one", 1)
    pool.client(1).run(die_at, 400_000)
    with pytest.raises(ElasticMPIError, match="could write its rows twice"):
        frame().to_sql("rows", f"sqlite:///{tmp_path}/rows.db", index=False, chunksize=1000)
    with contextlib.closing(sqlite3.connect(tmp_path / "rows.db")) as database:
        [(rows, distinct)] = database.execute("select count(x), count(distinct x) from rows")
    assert 0 < rows == distinct
