import numpy as np
import pytest

import asyncloader as al
from asyncloader._codecs.images import geometry
from asyncloader.datasets import Concat, ImageFolder, Subset
from tests.codecs.support import encoded, photo, write

COUNT = 24


class AsyncPart:
    def __len__(self):
        return 1

    async def get_batch(self, indices):
        return np.zeros((len(indices), 3, 8, 8), np.uint8), indices


VIEWS = {
    "itself": lambda data: data,
    "subset": lambda data: Subset(data, np.arange(COUNT)[::-1]),
    "concat": lambda data: data[:10] + data[10:],
    "nested": lambda data: Concat([Concat([data[:5], data[5:12]])[::-1], data[12:]]),
    "async concat": lambda data: Concat([data[:10], AsyncPart(), data[11:]]),
    "sample by sample": lambda data: data.map(lambda sample: sample),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Copies of one image, so that only the draws tell samples apart."""
    data = encoded(photo().resize((96, 64)), "JPEG")
    root = write(tmp_path_factory.mktemp("images"), {f"a/{n}.jpg": data for n in range(COUNT)})
    return ImageFolder(root, (8, 8), "random")


def epoch(data, batch_size, state=None, **options):
    with al.DataLoader(data, batch_size, shuffle=True, **options) as loader:
        if state:
            loader.load_state_dict(state)
        return [image.tobytes() for images, _ in loader for image in images]


@pytest.mark.parametrize("transform", [None, al.transforms.RandomFlip()])
@pytest.mark.parametrize("view", VIEWS)
def test_draws_depend_on_the_position_alone(folder, view, transform):
    data, options = VIEWS[view](folder), {"transform": transform}
    wanted = epoch(data, 1, **options)
    assert len(set(wanted)) == COUNT
    assert epoch(data, 7, num_workers=3, **options) == wanted
    ranks = [epoch(data, 4, shard=al.Shard(rank, 2), **options) for rank in (0, 1)]
    assert [x for at in (0, 4, 8) for rank in ranks for x in rank[at : at + 4]] == wanted
    with al.DataLoader(data, 5, shuffle=True, **options) as loader:
        next(iter(loader))
        state = loader.state_dict()
    assert epoch(data, 8, state, **options) == wanted[5:]


def test_every_way_of_reading_draws_the_same_crops(folder):
    assert epoch(VIEWS["sample by sample"](folder), 6) == epoch(folder, 6)
    assert epoch(VIEWS["concat"](folder), 6) == epoch(folder, 6)


def test_each_epoch_and_seed_has_its_own_crops(folder):
    with al.DataLoader(folder, COUNT) as loader:
        assert not np.array_equal(next(iter(loader))[0], next(iter(loader))[0])
    assert set(epoch(folder, 6, seed=1)) != set(epoch(folder, 6))


@pytest.mark.parametrize("aspect", [0.01, 0.75, 1, 2, 100])
def test_a_random_crop_lies_inside_and_keeps_near_the_shape(aspect):
    draws = np.random.default_rng(0).random((500, geometry.DRAWS)).tolist()
    top, left, height, width = np.array([geometry.random_resized(aspect, d) for d in draws]).T
    assert min(top.min(), left.min()) >= 0
    assert max((top + height).max(), (left + width).max()) <= 1
    assert np.abs(np.log(width / height / aspect)).max() <= np.log(4 / 3)
    if aspect == 1:
        assert 0.08 <= (height * width).min() < 0.1 < 0.9 < (height * width).max()
