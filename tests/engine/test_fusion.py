"""A loader gives the same batches and errors when no two of its steps are fused."""

import functools

import pytest

from asyncloader._engine import plan as planning
from tests.loader import kinds
from tests.loader.support import draw, failing, notes, with_draw


async def awaited(value):
    return value


def reject_nine(batch):
    if 9 in batch:
        raise OSError("bad batch")
    return batch


OPTIONS = {
    "bare": {},
    "functions": {"transform": with_draw, "batch_transform": lambda batch: (batch, draw())},
    "threads": {"transform": [kinds.same, awaited, with_draw], "num_workers": 3},
    "loop": {"transform": with_draw, "batch_transform": awaited, "num_workers": 0},
    "bad transform": {"transform": failing(9, OSError)},
    "bad batch": {"batch_transform": reject_nine, "num_workers": 2},
}


@pytest.mark.parametrize("kind", kinds.ALL)
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_fused_and_unfused_plans_agree(sync, monkeypatch, kind, options):
    def outcome():
        loader = sync.loader(kind(20, failing(15, OSError)), 3, **options)
        seen, error = sync.until_error(loader, OSError)
        return loader.stats().plan.count("|"), (seen, str(error), notes(error))

    fused_hops, fused = outcome()
    monkeypatch.setattr(planning, "plan", functools.partial(planning.plan, fuse=False))
    unfused_hops, unfused = outcome()
    assert unfused_hops > fused_hops
    assert unfused == fused
    assert len(fused[0]) in (3, 5)
