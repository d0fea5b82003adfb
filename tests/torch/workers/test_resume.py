import contextlib
import io
import threading

import pytest
import torch

from asyncloader.errors import StateError
from asyncloader.torch import DataLoader, _position
from tests.torch.workers.support import CountingStream, Noisy, Stream, outcomes, plain


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def make(kind, **options):
    shuffle = {"shuffle": True, "generator": torch.Generator().manual_seed(1)}
    return DataLoader(kind(), 3, num_workers=2, **(shuffle if kind is Noisy else {}), **options)


@pytest.mark.parametrize("kind", [Noisy, Stream, CountingStream])
def test_a_resume_continues_the_samples_and_the_draws(kind):
    loader, states, batches = make(kind), [], []
    for batch in loader:
        batches.append(plain(batch))
        states.append(stored(loader.state_dict()))
    for done in (1, 3, 5):
        (resumed := make(kind)).load_state_dict(states[done - 1])
        assert outcomes(resumed, 1) == batches[done : done + 1]
        if done == 3:
            state = stored(resumed.state_dict())
            (resumed := make(kind)).load_state_dict(state)
            assert outcomes(resumed) == batches[done + 1 :]


@pytest.mark.parametrize("kind", [Noisy, Stream, CountingStream])
def test_persistent_workers_draw_on_in_later_epochs(kind):
    loader = make(kind, persistent_workers=True)
    outcomes(loader, 1)
    loop = iter(loader)
    next(loop)
    within = stored(loader.state_dict())
    rest = outcomes(loop)
    between = stored(loader.state_dict())
    following = outcomes(loader)
    for state, expected in ((within, [rest, following]), (between, [following])):
        (resumed := make(kind, persistent_workers=True)).load_state_dict(state)
        in_doubt = kind is CountingStream and state is within  # one worker has yet to deliver
        with pytest.warns(match="after a break") if in_doubt else contextlib.nullcontext():
            assert [outcomes(resumed) for _ in expected] == expected


def test_other_ranks_get_the_same_keys_and_draws_of_their_own(monkeypatch):
    loop = iter(loader := make(Noisy))
    next(loop)
    state, found = loader.state_dict(), [next(loop)]
    for rank in (1, 1, 2):
        monkeypatch.setattr(_position, "ranks", lambda rank=rank: (rank, 1))
        (resumed := make(Noisy)).load_state_dict(state)
        found.append(next(iter(resumed)))
    assert all(batch["key"].equal(found[0]["key"]) for batch in found)
    for name in ("python", "numpy", "torch"):
        draws = [batch[name].sum().item() for batch in found]
        assert draws[1] == draws[2] and len(set(draws)) == 3


def test_another_ranks_stream_is_refused(monkeypatch):
    outcomes(loader := make(CountingStream), 1)
    loader.load_state_dict(loader.state_dict())
    monkeypatch.setattr(_position, "ranks", lambda: (1, 1))
    with pytest.raises(StateError, match="another rank's stream"):
        iter(loader)


def test_a_state_that_cannot_leave_its_worker_fails_only_when_it_is_saved():
    class Locked(CountingStream):
        def state_dict(self):
            return threading.Lock()

    loader = make(Locked)
    assert TypeError not in outcomes(loader, 2)
    with pytest.raises(StateError, match=r"cannot pickle '_thread\.lock'"):
        loader.state_dict()
