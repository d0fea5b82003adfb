"""Each check runs in this process, and on two real ranks, which start once for all of them."""

import os

import pytest

from tests.examples.trainers.jobs import started, torchrun
from tests.frameworks.checks import CHECKS, ON_TWO_RANKS

pytestmark = [
    pytest.mark.timeout(600),
    pytest.mark.filterwarnings("ignore:.*LeafSpec.* is deprecated"),  # Lightning's use of torch
    pytest.mark.filterwarnings("ignore:.*does not have many workers"),
    pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


@pytest.mark.parametrize("name", CHECKS)
def test_one_process(name, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the frameworks leave settings in it
    CHECKS[name](tmp_path)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with started(torchrun(2, "-m", "tests.frameworks.checks", folder)) as process:
        return folder, process.stdout.read()


@pytest.mark.parametrize("name", ON_TWO_RANKS)
def test_two_ranks(name, job):
    folder, output = job
    passed = folder / f"{list(ON_TWO_RANKS).index(name)}.passed"
    assert passed.exists(), f"The job ended at or before this check:\n{output[-6000:]}"
