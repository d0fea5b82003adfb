"""The simulation of ranks runs, and notices a wrong batch. No speed is asserted."""

import pytest

from benchmarks import ranks


def test_ten_billion_samples_leave_a_small_state(capsys):
    ranks.main(["--played", "2", "--steps", "2", "--batch-size", "4"])
    rows = [row.split("|") for row in capsys.readouterr().out.splitlines()[2:]]
    assert len(rows) == 2 * len(ranks.ORDERS)
    assert all(int(row[-2]) < 1000 for row in rows)


def test_another_ranks_batch_is_noticed():
    job = ranks.Job("`shuffle=True`", 10_000, 4, 8)
    batch = ranks.play(job, 1, state := job.half_way(), 1)[2]
    ranks.check(job, state, {1: batch})
    with pytest.raises(SystemExit, match="rank 2"):
        ranks.check(job, state, {2: batch})
