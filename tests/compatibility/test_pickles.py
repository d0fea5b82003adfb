"""Settings that a released version pickled into a checkpoint still load, and do the same."""

import pickle
from pathlib import Path

import pytest

from tests.compatibility.settings import SETTINGS

SAVED = Path(__file__).with_name("pickles_v1")


@pytest.mark.parametrize("name", SETTINGS)
def test_a_saved_pickle_does_what_a_new_object_does(name):
    make, use = SETTINGS[name]
    loaded = pickle.loads((SAVED / f"{name}.pickle").read_bytes())
    assert type(loaded) is type(make())
    assert use(loaded) == use(make())
