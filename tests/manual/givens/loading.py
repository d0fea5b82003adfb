"""Files and objects for the loader's pages."""

import numpy as np

from tests.manual.givens.common import LABELS, page


@page("reference/order-and-resume")
def order_and_resume():
    from tests.datasets.blocks.blocked import Blocked

    texts = [np.arange(1 + n % 50) for n in range(200)]
    return {"labels": LABELS, "texts": texts, "table": Blocked([50] * 12)}
