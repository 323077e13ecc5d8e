"""Workloads of the form in graph_workloads.py, on monthly NetCDF files that are slow to load.

Call them once there is a client: xarray chooses its file locks by the scheduler that it finds.
"""

import functools

import numpy as np
import xarray as xr

LATITUDES, LONGITUDES = 90, 180  # with a value a day, 3.9 MB a month
BAND = 3  # latitudes in a new chunk. Dask joins months up to the size of one of those


def climatology(count, slow, folder):
    files = _write_months(count, folder)

    def monthly_means(dataset):
        return dataset.groupby("time.month").mean()

    def check(result):
        xr.testing.assert_allclose(result, monthly_means(_load(files)), rtol=1e-12)

    return monthly_means(_open_slowly(files, slow)).compute, check


def netcdf(count, slow, folder):
    files = _write_months(count, folder)
    written, serial = folder / "written.nc", folder / "serial.nc"

    def check(_):
        _in_celsius(_load(files)).to_netcdf(serial)
        xr.testing.assert_identical(xr.load_dataset(written), xr.load_dataset(serial))

    return functools.partial(_in_celsius(_open_slowly(files, slow)).to_netcdf, written), check


def zarr(count, slow, folder):
    """From a chunk for each month to a chunk for each band of latitudes."""
    files = _write_months(count, folder)
    written, serial = folder / "written.zarr", folder / "serial.zarr"
    dataset = _open_slowly(files, slow)
    # Without the limit Dask would first join these small months, and send them as one piece.
    bands = dataset.temperature.data.rechunk((-1, BAND, -1), method="p2p", block_size_limit=1)

    def check(_):
        _load(files).to_zarr(serial, consolidated=False)
        stores = (xr.load_dataset(p, engine="zarr", consolidated=False) for p in (written, serial))
        xr.testing.assert_identical(*stores)

    dataset = dataset.copy(data={"temperature": bands})
    # Not compute=False: with that, Dask itself loses the dependencies of a P2P rechunk.
    return functools.partial(dataset.to_zarr, written, consolidated=False), check


def _write_months(count, folder):
    files = []
    for number in range(count):
        month = np.datetime64("2001-01") + number
        days = np.arange(month, month + 1, dtype="datetime64[D]").astype("datetime64[ns]")
        kelvin = np.random.default_rng(number).normal(288, 10, (len(days), LATITUDES, LONGITUDES))
        coordinates = {
            "time": days,
            "lat": np.linspace(-89, 89, LATITUDES),
            "lon": np.linspace(0, 358, LONGITUDES),
        }
        files.append(folder / f"{month}.nc")
        xr.Dataset({"temperature": (list(coordinates), kelvin)}, coordinates).to_netcdf(files[-1])
    return files


def _load(files):
    return xr.concat([xr.load_dataset(file) for file in files], "time").drop_encoding()


def _open_slowly(files, slow):
    dataset = xr.open_mfdataset(files, chunks=-1).drop_encoding()
    months = dataset.temperature.data.map_blocks(_delay, slow, meta=np.empty((0, 0, 0)))
    return dataset.copy(data={"temperature": months})


def _delay(month, slow, block_id=None):
    with slow(block_id[0]):
        return month


def _in_celsius(dataset):
    return dataset - 273.15
