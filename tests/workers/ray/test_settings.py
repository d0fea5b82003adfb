"""What needs no cluster."""

import sys

import pytest

import asyncloader as al
from asyncloader._workers.ray.clock import Clock


def test_a_missing_ray_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match="pip install ray") as caught:
        al.DataLoader(range(4), executor=al.RayExecutor())
    assert isinstance(caught.value, al.LoaderError)


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"num_actors": 0}, ValueError, "num_actors"),
        ({"num_actors": 1.5}, TypeError, "num_actors"),
        ({"retries": -1}, ValueError, "retries"),
        ({"actor_options": ["num_cpus"]}, TypeError, "must be a dict"),
        ({"actor_options": {"max_concurrency": 2}}, ValueError, "one batch at a time"),
        ({"actor_options": {"max_restarts": 2}}, ValueError, "pass retries="),
        ({"actor_options": {"lifetime": "detached"}}, ValueError, "belong to one loader"),
    ],
)
def test_bad_settings_are_refused(settings, kind, message):
    with pytest.raises(kind, match=message) as caught:
        al.RayExecutor(**settings)
    assert isinstance(caught.value, al.LoaderError)


def test_two_different_counts_are_refused():
    with pytest.raises(ValueError, match=r"num_workers is 3.*num_actors=2"):
        al.DataLoader(range(4), num_workers=3, executor=al.RayExecutor(2))


def test_the_clock_of_this_machine_is_left_alone():
    assert Clock().observe(sent=10, began=11, ended=12, received=15) == 0


@pytest.mark.parametrize("ahead", [-5000, 5000])
def test_another_clock_is_found_to_within_the_quickest_message(ahead):
    clock = Clock()
    for sent, delay in [(0, 3), (100, 0.25), (200, 9)]:
        began = sent + delay + ahead
        offset = clock.observe(sent, began, began + 1, sent + 1 + 2 * delay)
        assert sent <= began + offset <= sent + 2 * delay
    assert abs(offset + ahead) <= 0.25
