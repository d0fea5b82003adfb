"""What a state cannot promise is told."""

import pytest

import asyncloader as al
from asyncloader.errors import StateError
from tests.loader import kinds
from tests.loader.support import flat, saved


class Forgetful(kinds.ResumableStream):
    def _indices(self):
        self.start = 0
        return super()._indices()


class AsyncForgetful(kinds.AsyncResumableStream):
    def _indices(self):
        self.start = 0
        return super()._indices()


@pytest.mark.parametrize(
    "make",
    [
        lambda size: al.DataLoader(Forgetful(9), size),
        lambda size: al.DataLoader(AsyncForgetful(9), size),
        lambda size: al.DataLoader(range(9), size, sampler=Forgetful(9)),
        lambda size: al.Pipeline(Forgetful(9)).batch(size),
        lambda size: al.Pipeline(AsyncForgetful(9)).batch(size),
    ],
    ids=["stream", "async stream", "sampler", "pipeline", "async pipeline"],
)
@pytest.mark.parametrize("size", [1, 2])
def test_a_source_that_ignores_its_loaded_state_is_named(sync, make, size):
    with make(size) as source, make(3) as resumed:
        sync.take(source, 1)
        resumed.load_state_dict(saved(source))
        with pytest.warns(UserWarning, match="Forgetful seems to have started again"):
            assert flat(sync.take(resumed)) == list(range(9))


class Curriculum(kinds.Indexed):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        raise AssertionError("the loader must leave this to the user")


@pytest.mark.parametrize(
    "make",
    [
        lambda dataset: al.DataLoader(dataset),
        lambda dataset: al.DataLoader(al.datasets.Subset(dataset, [1, 2])),
        lambda dataset: al.Pipeline(al.DataLoader(dataset)),
    ],
    ids=["itself", "view", "pipeline"],
)
def test_an_indexed_datasets_own_state_is_said_to_be_left_out(make):
    with make(Curriculum(4)) as source:
        assert list(source)
        with pytest.warns(UserWarning, match="leaves out the state_dict.. of Curriculum") as told:
            source.load_state_dict(source.state_dict())
    assert [warning.filename for warning in told] == [__file__] * 2


@pytest.mark.filterwarnings("ignore:This job has 2 ranks")
def test_without_a_shard_a_streams_state_belongs_to_the_launchers_rank(sync, monkeypatch):
    def state_of(rank, state=None, **options):
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setenv("RANK", str(rank))
        loader = sync.loader(kinds.ResumableStream(9), 2, **options)
        if state:
            loader.load_state_dict(state)
        return sync.take(loader, 1), saved(loader)

    assert state_of(1, state_of(1)[1])[0] == [[2, 3]]
    with pytest.raises(StateError, match=r"\[0, 2\] there and \[1, 2\] here.*loader_\{rank\}"):
        state_of(1, state_of(0)[1])
    same_data = {"shard": al.Shard(0, 1)}
    assert state_of(1, state_of(0, **same_data)[1], **same_data)[0] == [[2, 3]]
