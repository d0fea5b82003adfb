"""Folders of tables in a bucket."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from asyncloader import datasets


@pytest.mark.parametrize("slash", ["/", ""])
def test_a_folder_that_spark_wrote_gives_its_table(bucket, slash):
    for key, x in [("y=a%2F/part-0", 1), ("y=b/part-0", 2), ("_temporary/0/y=b/part-0", 2)]:
        sink = pa.BufferOutputStream()
        pq.write_table(pa.table({"x": [x]}), sink)
        bucket.put(f"table/{key}.parquet", sink.getvalue().to_pybytes())
    bucket.put("table/README.md", b"Some words.")
    bucket.put("table/_SUCCESS", b"")
    for make in (datasets.open, datasets.ParquetDataset):
        data = make(f"{bucket.url}/table{slash}", storage_options=bucket.options)
        assert list(data) == [{"x": 1, "y": "a/"}, {"x": 2, "y": "b"}]
