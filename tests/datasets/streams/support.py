"""What the tests of streams share."""

import gzip
import json
import operator
import warnings

import asyncloader as al

ids = operator.itemgetter("id")


def write_shards(folder, sizes):
    """Gzipped files in which row `i` of file `f` has the id `1000 * f + i`. Returns the ids."""
    folder.mkdir(exist_ok=True)
    files = [[1000 * number + row for row in range(size)] for number, size in enumerate(sizes)]
    for number, rows in enumerate(files):
        text = "".join(json.dumps({"id": row}) + "\n" for row in rows)
        (folder / f"{number:03}.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    return files


def rank_loaders(stream, batch_size, world_size, uneven="exact", **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The stream has .* cannot share out")
        return [
            al.DataLoader(
                stream,
                batch_size,
                shard=al.Shard(rank, world_size, uneven),
                collate_fn=list,
                **options,
            )
            for rank in range(world_size)
        ]


def rows(batches):
    return [row for batch in batches for row in batch]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))
