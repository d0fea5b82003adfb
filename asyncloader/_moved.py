"""The modules that pickles of released versions name, and where their contents are now.

Transforms, `Pad`, `Shard`, `Skip` and samplers end up in checkpoints, so moving one adds a row.
So do datasets that hold their data in memory. One that reads files may fail to load.
"""

import importlib
import sys
import types
from typing import Any

from asyncloader._util import trees
from asyncloader._util.columns import ArrayColumn
from asyncloader.datasets import _mixture

MOVED = {
    "_errors": "errors",
    "_images": "_codecs.images",
    "_images.decoder": "_codecs.images.decoder",
    "_images.transforms": "transforms._images",
    "_layout": "_util.layout",
    "_normalize": "transforms._normalize",
    "_one_hot": "transforms._one_hot",
    "_pack": "collate._pack",
    "_pad": "collate._pad",
    "_random": "_util.rng",
    "_ray_executor": "_steps.ray_executor",
    "_serving": "_batcher",
    "_serving.stats": "_batcher.stats",
    "_shard": "samplers._shard",
    "_skip": "_steps.skip_policy",
}

for old, new in MOVED.items():
    sys.modules[f"asyncloader.{old}"] = importlib.import_module(f"asyncloader.{new}")


def _table(shape: Any, columns: list[Any]) -> Any:
    return trees.flatten(shape)[1].build(columns)


_columns = sys.modules["asyncloader.datasets._columns"] = types.ModuleType("_columns")
vars(_columns).update(ArrayColumn=ArrayColumn, _table=_table)
vars(_mixture).update(_Fork=_mixture._Split)
