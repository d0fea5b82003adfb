import errno
import fcntl
import hashlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import asyncloader as al
from asyncloader.datasets._io.remote import cache
from tests.datasets.io.remote.support import MIB, noise, served, whole

DATA = noise(2 * MIB + 100)
SAVED = Path(__file__).with_name("cache_v1")
SAVED_BLOCK = bytes(n * n % 251 for n in range(17_000))


def entries(folder):
    return sorted(folder.glob("blocks-v1/*/*"))


def used(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_later_dataset_reads_from_the_cache(server, tmp_path):
    whole(served(server, DATA, cache=tmp_path))
    assert whole(served(server, DATA, cache=tmp_path)) == DATA
    assert server.requests == []


@pytest.mark.parametrize("has_version", [True, False])
def test_new_content_is_never_served_from_old_entries(server, tmp_path, has_version):
    if not has_version:
        server.etag = server.modified = None
    assert whole(served(server, b"old", cache=tmp_path)) == b"old"
    assert whole(served(server, b"new", cache=tmp_path)) == b"new"


def test_the_saved_cache_is_read_and_is_what_we_write(tmp_path):
    old, new = shutil.copytree(SAVED, tmp_path / "old"), tmp_path / "new"
    cuts = [(0, 17_000), (16_380, 16_390)]
    pieces = cache.Cache(old, None).read("example", 3, 17_000, cuts)
    assert pieces == [SAVED_BLOCK[start:end] for start, end in cuts]
    cache.Cache(new, None).write("example", 3, memoryview(SAVED_BLOCK))
    for path in filter(Path.is_file, SAVED.rglob("*")):
        assert (new / path.relative_to(SAVED)).read_bytes() == path.read_bytes()


def test_an_entry_is_named_for_its_url_size_version_and_block(server, tmp_path):
    server.etag = '"v7"'
    served(server, DATA, cache=tmp_path).read_ranges([MIB], [1])
    name = hashlib.sha256(f'["{server.url}/data.bin", [], 2097252, "v7"]\n1'.encode()).hexdigest()
    assert entries(tmp_path) == [tmp_path / "blocks-v1" / name[:2] / name]


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[:100],
        lambda own, other: own[:-1],
        lambda own, other: b"ALBLOCK2" + own[8:],
        lambda own, other: own[:8] + bytes(len(own) - 8),
        lambda own, other: own[:-1] + bytes([own[-1] ^ 1]),
        lambda own, other: other,
    ],
)
def test_a_damaged_entry_is_fetched_again_and_mended(server, tmp_path, damage):
    file = served(server, DATA[: 2 * MIB], cache=tmp_path)
    whole(file)
    own, other = entries(tmp_path)
    own.write_bytes(damage(own.read_bytes(), other.read_bytes()))
    server.requests.clear()
    assert whole(file) == whole(file) == DATA[: 2 * MIB]
    assert len(server.requests) == 1


def test_the_cap_holds_and_the_least_recently_used_go(server, tmp_path):
    (tmp_path / "notes.txt").write_text("not ours")
    file = served(server, noise(6 * MIB), cache=tmp_path, cache_bytes=5 * MIB)
    file.read_ranges(range(0, 4 * MIB, MIB), [1] * 4)
    for entry in entries(tmp_path):
        os.utime(entry, (0, 0))
    for block in (0, 4, 5):
        file.read_ranges([block * MIB], [1])
        assert used(tmp_path) <= 5 * MIB
    server.requests.clear()
    file.read_ranges([0, 4 * MIB, 5 * MIB], [1] * 3)
    assert server.requests == []
    assert (tmp_path / "notes.txt").exists()


def test_a_damaged_count_is_made_again(server, tmp_path):
    file = served(server, noise(6 * MIB), cache=tmp_path, cache_bytes=4 * MIB)
    for block in range(6):
        file.read_ranges([block * MIB], [1])
        (tmp_path / "blocks-v1" / "used").write_bytes(bytes(12))
    assert 2 * MIB < used(tmp_path) <= 4 * MIB


@pytest.mark.parametrize("step", ["open", "pwrite", "replace"])
def test_a_full_disk_fails_no_read_and_is_logged_once(server, tmp_path, monkeypatch, caplog, step):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    file = served(server, DATA, cache=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, step, full)
        assert [file.read_ranges([n], [5])[0] for n in (0, MIB)] == [DATA[:5], DATA[MIB:][:5]]
    assert caplog.text.count("No space left") == 1
    assert used(tmp_path) <= 12


def test_a_lock_that_is_never_given_up_fails_no_read(server, tmp_path, monkeypatch):
    file = served(server, DATA, cache=tmp_path)
    file.read_ranges([0], [1])
    monkeypatch.setattr(cache, "_LOCK_WAIT", 0.01)
    with open(tmp_path / "blocks-v1" / "used") as used_file:
        fcntl.flock(used_file, fcntl.LOCK_EX)
        assert whole(file) == DATA
    assert len(entries(tmp_path)) == 1


def test_local_files_make_no_cache(tmp_path):
    assert al.datasets.FileDataset(__file__, cache=tmp_path / "cache")[0]
    assert not (tmp_path / "cache").exists()


_KILLED = """
import os, signal, sys
from asyncloader.datasets._io.remote import cache

def block(number):
    return memoryview(bytes([number]) * cache.BLOCK)

def count_down(frame, event, argument):
    global lines
    if frame.f_code.co_name not in ("write", "_reserve", "_trim", "_publish"):
        return None
    lines -= 1
    if lines < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return count_down

for moment in range(1000):
    store = cache.Cache(f"{sys.argv[1]}/{moment}", 4 * cache.BLOCK)
    for number in range(3):
        store.write("a", number, block(number))
    if os.fork() == 0:
        lines = moment
        sys.settrace(count_down)
        store.write("a", 3, block(3))
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    for number in range(4):
        found = store.read("a", number, cache.BLOCK, [(0, cache.BLOCK)])
        assert found in (None, [block(number)])
    store.write("a", 4, block(4))
    assert store.read("a", 4, cache.BLOCK, [(0, 1)]) == [b"\\4"]
    files = [f"{root}/{n}" for root, _, names in os.walk(sys.argv[1]) for n in names]
    print(status, sum(map(os.path.getsize, files)))
    for name in files:
        os.unlink(name)
    if status == 0:
        break
"""


def test_a_kill_before_any_line_of_a_write_leaves_a_sound_cache(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", _KILLED, tmp_path], text=True)
    statuses, sizes = zip(*(map(int, line.split()) for line in output.splitlines()), strict=True)
    assert len(statuses) > 30
    assert (set(statuses[:-1]), statuses[-1]) == ({-signal.SIGKILL}, 0)
    assert max(sizes) <= 4 * MIB


_RANK = """
import random, sys
from asyncloader.datasets._io.opening import open_files
url, original, folder, seed = sys.argv[1:]
remote, local = open_files([url, original], cache=folder, cache_bytes=4 << 20)
random.seed(seed)
print(flush=True)
sys.stdin.read()
for _ in range(20):
    starts = random.sample(range(local.size - 50_000), 3)
    assert remote.read_ranges(starts, [50_000] * 3) == local.read_ranges(starts, [50_000] * 3)
"""


def test_processes_share_a_cache_that_is_too_small_for_them(server, tmp_path):
    server.files["a"] = noise(8 * MIB)
    (tmp_path / "a").write_bytes(server.files["a"])
    command = [sys.executable, "-c", _RANK, f"{server.url}/a", tmp_path / "a", tmp_path / "cache"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    ranks = [subprocess.Popen([*command, seed], **pipes) for seed in "012"]
    assert [rank.stdout.readline() for rank in ranks] == [b"\n"] * 3
    for rank in ranks:
        rank.stdin.close()
    for rank in ranks:
        with rank:
            assert (rank.stdout.read(), rank.wait()) == (b"", 0)
    assert MIB < used(tmp_path / "cache") <= 4 * MIB
