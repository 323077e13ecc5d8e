"""Recognises Dask's tasks that write a part of a collection, whose results are never reused.

Such a result says only that the part was written. The script's next run may have emptied the store,
as `to_zarr(mode="w")` does, and the part would then be missing with no error.
"""

from __future__ import annotations

import re

# This maps each module to its writer. Other writers, such as that of `to_csv`, have random keys.
WRITERS = {
    "dask.array.core": "load_store_chunk",
    "dask.bag.avro": "_write_avro_part",
    "dask.bag.core": "_to_textfiles_chunk",
    "dask.dataframe.io.hdf": "_pd_to_hdf",
    "dask.dataframe.io.orc.arrow": "ArrowORCEngine",
    "dask.dataframe.io.parquet.core": "ToParquetFunctionWrapper",
    "dask.dataframe.io.sql": "_to_sql_chunk",
}
_NAME = re.compile("|".join(WRITERS.values()).encode())


def are_named_in(pickled: bytes) -> bool:
    """Return whether a pickle names a writer, as it does however Dask has wrapped the writer."""
    return b"dask." in pickled and _NAME.search(pickled) is not None
