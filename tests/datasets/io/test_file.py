"""What `File` promises, on disk and on a server alike."""

import io
import os
import pickle
import re
import struct

import numpy as np
import pytest

from asyncloader.datasets import File, open_files
from asyncloader.datasets._io import local
from asyncloader.errors import DataError, MissingFileError, OptionError, OptionTypeError
from tests.datasets.io.compressors import COMPRESS
from tests.datasets.support import open_under

DATA = np.random.default_rng(0).bytes(1000)
LONG = np.arange(200_000, dtype="<u4").tobytes()


def content(file):
    with file.open(decompress=True) as stream:
        return stream.read()


def gathered(file, indices, width=4, **options):
    file.gather(indices, out := np.zeros((len(indices), width), "u1"), **options)
    return [row.tobytes() for row in out]


READS = {
    "stream": content,
    "ranges": lambda file: file.read_ranges([0], [4]),
    "one row": lambda file: gathered(file, [0]),
    "many rows": lambda file: gathered(file, [0, 1, 2]),
}


def test_a_file_describes_itself_and_survives_a_pickle_and_release(put):
    path = put("a", DATA)
    (file,) = pickle.loads(pickle.dumps(open_files(path)))
    assert isinstance(file, File)
    assert (file.path, file.size, file.remote) == (path, 1000, path.startswith("http"))
    assert file.read_ranges([990, 0, 2, 5], [10, 4, 4, 0]) == [DATA[990:], DATA[:4], DATA[2:6], b""]
    file.release()
    assert content(file) == DATA
    assert open_files(path)[0].version == file.version
    put("a", DATA[::-1])
    if not file.remote:
        os.utime(path, (1, 1))
    assert open_files(path)[0].version != file.version


@pytest.mark.parametrize("decompress", [False, True])
def test_a_plain_stream_seeks_anywhere_whatever_its_name(put, decompress):
    with open_files(put("a.gz", DATA))[0].open(decompress=decompress) as stream:
        stream.seek(-10, io.SEEK_END)
        assert stream.read() == DATA[-10:]
        stream.seek(3)
        assert stream.read(4) == DATA[3:7]


@pytest.mark.parametrize("suffix", COMPRESS)
def test_members_are_joined_and_the_stored_bytes_stay_readable(put, suffix):
    stored = b"".join(map(COMPRESS[suffix], [b"a", b"", LONG, DATA]))
    (file,) = open_files(put("no-suffix", stored))
    assert content(file) == b"a" + LONG + DATA
    with file.open() as stream:
        assert stream.read() == stored
    assert (file.size, file.read_ranges([0], [9])) == (len(stored), [stored[:9]])


def test_skippable_zstd_frames_are_skipped(put):
    skippable = struct.pack("<2I", 0x184D2A50, 4) + b"size"
    assert content(*open_files(put("a", 2 * (skippable + COMPRESS[".zst"](DATA))))) == 2 * DATA


@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_decompressed_stream_seeks_only_forwards_and_closes_its_file(tmp_path, suffix):
    (tmp_path / "a").write_bytes(COMPRESS[suffix](LONG))
    with open_files(tmp_path / "a")[0].open(decompress=True) as stream:
        stream.seek(700_000)
        assert (stream.read(8), stream.tell()) == (LONG[700_000:700_008], 700_008)
        for target in [(0,), (0, io.SEEK_END)]:
            with pytest.raises(io.UnsupportedOperation, match="forwards only"):
                stream.seek(*target)
    assert open_under(tmp_path) == 0


@pytest.mark.parametrize("suffix", COMPRESS)
def test_every_cut_and_a_damaged_later_member_are_errors_that_name_the_file(tmp_path, suffix):
    good, path = COMPRESS[suffix](DATA[:50]), tmp_path / "bad"
    cuts = [(good + good)[:at] for at in range(10, 2 * len(good)) if at != len(good)]
    flips = [good + good[:at] + bytes([good[at] ^ 0xFF]) + good[at + 1 :] for at in (0, 40)]
    for stored in (*cuts, *flips):
        path.write_bytes(stored)
        with open_files(path)[0].open(decompress=True) as stream:
            for _ in range(2):  # The second read must not look like the end of the data.
                with pytest.raises(DataError, match=re.escape(str(path))):
                    stream.read()


@pytest.mark.parametrize("indices", [[7], [9, 0], [5, 0, 5, 80], []])
@pytest.mark.parametrize(("offset", "stride"), [(0, None), (3, None), (1, 12), (5, 1)])
def test_gather_copies_each_row_from_its_place(put, indices, offset, stride):
    starts = [offset + index * (stride or 4) for index in indices]
    found = gathered(*open_files(put("a", DATA)), indices, offset=offset, stride=stride)
    assert found == [DATA[start : start + 4] for start in starts]


def test_gather_fills_an_array_of_any_layout_up_to_the_last_byte(put):
    (file,) = open_files(put("a", DATA))
    records = np.zeros(3, [("other", "u1"), ("value", ">u4")])
    file.gather(np.array([249, 0, 1], "u1"), records["value"])
    assert records["value"].tolist() == np.frombuffer(DATA, ">u4")[[249, 0, 1]].tolist()
    assert not records["other"].any()


@pytest.mark.parametrize("index", [250, -1, 2**62, 2**64 - 1])
def test_a_row_outside_the_file_is_refused(put, index):
    with pytest.raises(DataError, match="has 1000 bytes"):
        gathered(*open_files(put("a", DATA)), np.array([0, index, 1], "i8" if index < 0 else "u8"))


@pytest.mark.parametrize(
    ("indices", "out", "options", "error"),
    [
        ([0.5], np.zeros(1), {}, OptionTypeError),
        ([True], np.zeros(1), {}, OptionTypeError),
        ([[0]], np.zeros(1), {}, OptionTypeError),
        ([0], np.zeros(1, object), {}, OptionTypeError),
        ([0], bytearray(1), {}, OptionTypeError),
        ([0], np.zeros(2), {}, OptionError),
        ([0], np.frombuffer(b"x", "u1"), {}, OptionError),
        ([0], np.zeros(1), {"offset": -1}, OptionError),
        ([0], np.zeros(1), {"stride": 0}, OptionError),
    ],
)
def test_gather_refuses_bad_arguments(put, indices, out, options, error):
    with pytest.raises(error):
        open_files(put("a", DATA))[0].gather(indices, out, **options)


@pytest.mark.parametrize("read", READS)
def test_every_read_of_a_changed_file_fails(put, read):
    (file,) = open_files(put("a", DATA))
    READS[read](file)
    put("a", DATA[:-1])
    with pytest.raises(DataError, match="went from 1000 to 999 bytes"):
        READS[read](file)


@pytest.mark.parametrize("size", [-1, 600_000])
def test_an_open_stream_notices_a_change(put, size):
    with open_files(put("a", LONG))[0].open() as stream:
        stream.read(4)
        put("a", LONG + b"more")
        with pytest.raises(DataError, match="after the dataset was made"):
            stream.read(size)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    return tmp_path / "a"


def replace_alike(path):
    path.with_name("new").write_bytes(DATA[::-1])
    os.utime(path.with_name("new"), ns=(0, path.stat().st_mtime_ns))
    path.with_name("new").replace(path)


@pytest.mark.parametrize("read", READS)
def test_a_replacement_of_equal_size_and_time_is_noticed_before_the_first_read(path, read):
    (file,) = open_files(path)
    replace_alike(path)
    for each in (file, pickle.loads(pickle.dumps(file))):
        with pytest.raises(DataError, match="rewritten or replaced"):
            READS[read](each)
    assert open_under(path.parent) == 0
    path.unlink()
    with pytest.raises(MissingFileError, match="was removed"):
        READS[read](file)


def test_a_replacement_that_gets_the_same_inode_is_noticed(path):
    (file,), before = open_files(path), path.stat()
    if file._generation is None:
        pytest.skip("this file system does not count the uses of an inode")
    path.unlink()
    path.write_bytes(DATA[::-1])
    os.utime(path, ns=(0, before.st_mtime_ns))
    file._inode = path.stat().st_ino  # On ext4 it usually is the same already.
    with pytest.raises(DataError, match="rewritten or replaced"):
        content(file)


def test_a_file_that_another_process_has_leased_is_waited_for(path, monkeypatch):
    def leased(name, flags, real=os.open):
        if flags & os.O_NONBLOCK:
            raise BlockingIOError
        return real(name, flags)

    monkeypatch.setattr(os, "open", leased)
    assert content(*open_files(path)) == DATA


def test_new_permissions_and_links_are_no_change(path):
    (file,) = open_files(path)
    path.chmod(0o400)
    path.with_name("link").hardlink_to(path)
    assert content(file) == DATA


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_a_pipe_or_a_folder_in_place_of_the_file_is_an_error(path, make):
    (file,) = open_files(path)
    path.unlink()
    make(path)
    with pytest.raises(MissingFileError, match="was removed"):
        content(file)


def test_a_scan_notices_a_change_when_it_ends(path):
    with pytest.raises(DataError, match="from 1000 to 1 bytes"), open_files(path)[0]._scan():
        path.write_bytes(b"x")
    assert open_under(path.parent) == 0


def test_another_machine_may_read_its_own_copy(path, monkeypatch):
    (file,) = open_files(path)
    replace_alike(path)
    monkeypatch.setattr(os, "uname", lambda: ("Linux", "another machine"))
    assert content(pickle.loads(pickle.dumps(file))) == DATA[::-1]


def test_a_file_system_may_renumber_a_file_that_is_closed(path, monkeypatch):
    monkeypatch.setattr(local, "_CLOCK_TICK_NS", 0)
    (file,) = open_files(path)
    file._inode += 1
    assert content(file) == DATA
