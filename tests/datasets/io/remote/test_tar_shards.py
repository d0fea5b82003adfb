import pytest

import asyncloader as al
from asyncloader.datasets._readers import readers_of
from asyncloader.errors import DataError
from tests.datasets.formats.tar_files import COMPRESS, pairs, sample, tar_bytes
from tests.datasets.support import read


@pytest.mark.parametrize("codec", ["plain", "gzip"])
def test_remote_shards_are_opened_read_and_checked_for_changes(server, codec):
    for shard in range(3):
        server.files[f"{shard}"] = COMPRESS[codec](tar_bytes(pairs([2 * shard, 2 * shard + 1])))
    dataset = al.datasets.open(server.url + "/{0..2}", storage_options={})
    assert read(dataset, [5, 0, 3, 1]) == [sample(n) for n in (5, 0, 3, 1)]
    server.files["1"] = COMPRESS[codec](tar_bytes(pairs([8, 9])))
    with pytest.raises(DataError, match="/1"):
        read(dataset, [2])
    for thread in readers_of(dataset).release():
        thread.join()
