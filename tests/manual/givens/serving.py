"""Files and objects for the pages on serving."""

from tests.manual.givens.common import page


@page("reference/batcher")
def serving():
    return {"embed": lambda batch: batch[0].sum(axis=1)}
