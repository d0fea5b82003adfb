"""Files and objects for the loader's pages."""

import numpy as np

from tests.manual.givens.common import LABELS, page


@page("reference/blocks")
def blocks():
    from tests.datasets.blocks.blocked import Blocked

    return {"dataset": Blocked([50] * 12)}


@page("reference/samplers")
def samplers():
    return {"labels": LABELS, "texts": [np.arange(1 + n % 50) for n in range(200)]}
