"""Torchvision gives torchvision's own results, from draws that repeat."""

import dataclasses
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

import asyncloader as al
from asyncloader._util import trees
from asyncloader.errors import OptionError, OptionTypeError
from asyncloader.transforms import Torchvision, _torchvision

PRELOADS = True
PIXELS = np.random.default_rng(0).integers(0, 256, (24, 3, 20, 24), np.uint8)
IMAGES = al.datasets.ArrayDataset(PIXELS, np.arange(24) % 4)
FLIP, FLOAT = v2.RandomHorizontalFlip(1), v2.ToDtype(torch.float32, scale=True)
SOME = [v2.RandomRotation(30), v2.ColorJitter(0.5)]
ARGUMENTS = {
    "CenterCrop FiveCrop TenCrop RandomCrop RandomResizedCrop Resize RandomShortestSize": [8],
    "Pad RandomPosterize RandomAdjustSharpness UniformTemporalSubsample RandomRotation": [2],
    "GaussianBlur RandomAffine": [3],
    "Compose RandomApply RandomChoice RandomOrder": [SOME],
    "ColorJitter": [0.4, 0.4, 0.4, 0.1],
    "ConvertBoundingBoxFormat": ["CXCYWH"],
    "ElasticTransform": [20.0, 2.0],
    "JPEG": [(5, 90)],
    "Lambda": [lambda image: image * torch.rand(1), tv_tensors.Image],
    "LinearTransformation": [torch.eye(1440), torch.ones(1440)],
    "Normalize": [[0.5], [0.2]],
    "RandomResize": [8, 16],
    "RandomSolarize": [0.5],
    "ScaleJitter": [(16, 16)],
    "SetClampingMode": ["hard"],
    "ToDtype": [torch.float64],
}
PUBLIC = sorted(
    name
    for name, kind in vars(v2).items()
    if isinstance(kind, type) and issubclass(kind, v2.Transform) and kind is not v2.Transform
)
ONLY_IMAGES = "AugMix AutoAugment RandAugment TrivialAugmentWide FiveCrop TenCrop RandomErasing"


def annotations():
    size = {"canvas_size": (20, 24)}
    return {
        "boxes": tv_tensors.BoundingBoxes([[2, 3, 15, 14], [5, 5, 5, 5]], format="XYXY", **size),
        "masks": tv_tensors.Mask(PIXELS[1, :2] % 2),
        "points": tv_tensors.KeyPoints([[[4, 5]], [[9, 9]]], **size),
        "labels": torch.tensor([1, 2]),
    }


def global_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def values(tree):
    leaves = trees.flatten(tree, open_list=lambda _: True)[0]
    return [np.asarray(leaf).tolist() for leaf in leaves]


@pytest.mark.filterwarnings("ignore:The transform `ToTensor:UserWarning")
@pytest.mark.filterwarnings("ignore:The image decoding and encoding:DeprecationWarning")
@pytest.mark.parametrize("name", PUBLIC)
def test_each_transform_equals_torchvision_and_leaves_global_generators_alone(name, monkeypatch):
    arguments = next((given for names, given in ARGUMENTS.items() if name in names.split()), [])
    options = {"num_classes": 4} if name in ("MixUp", "CutMix") else {}
    transform = getattr(v2, name)(*arguments, **options)
    pixels, mark, rest = PIXELS[0], tv_tensors.Image, annotations()
    if options:
        pixels, rest = PIXELS[:4], torch.arange(4)
    elif name == "UniformTemporalSubsample":
        pixels, mark = PIXELS[:4], tv_tensors.Video
    elif name in (*ONLY_IMAGES.split(), "LinearTransformation"):
        rest = torch.tensor(1)
    if name in ("MixUp", "Normalize", "LinearTransformation", "ToTensor"):
        pixels = (pixels / 255).astype("float32")
    for seed in range(6):
        monkeypatch.setattr(_torchvision, "rng", lambda seed=seed: np.random.default_rng(seed))
        before = global_states()
        ours = Torchvision(transform, field=None)((pixels, rest))
        assert global_states() == before
        with torch.random.fork_rng():
            torch.manual_seed(int(np.random.default_rng(seed).integers(2**63)))
            assert values(ours) == values(transform((mark(pixels), rest)))


def recipe(**options):
    each = v2.Compose([v2.RandomResizedCrop(12), v2.TrivialAugmentWide(), FLOAT])
    mix = v2.RandomChoice([v2.MixUp(num_classes=4), v2.CutMix(num_classes=4)])
    steps = {"transform": Torchvision(each), "batch_transform": Torchvision(mix, field=[0, 1])}
    return al.DataLoader(IMAGES, 4, shuffle=True, seed=3, **steps, **options)


@pytest.mark.parametrize(
    "options", [{"num_workers": 1}, {"num_workers": 4}, {"executor": "process", "num_workers": 2}]
)
def test_batches_are_the_same_on_any_workers_and_after_a_resume(options):
    with recipe(num_workers=0) as loader:
        batches = iter(loader)
        first = [next(batches), next(batches)]
        state = loader.state_dict()
        rest, second_epoch = list(batches), list(loader)
    assert [type(leaf) for leaf in first[0]] == [torch.Tensor] * 2
    assert values(first + rest) != values(second_epoch)
    with recipe(**options) as loader:
        assert values(list(loader)) == values(first + rest)
        loader.load_state_dict(state)
        assert values([*loader, *loader]) == values(rest + second_epoch)


def test_each_sample_has_its_own_draws_and_each_frame_of_a_video_the_same():
    clips = al.datasets.ArrayDataset(np.broadcast_to(PIXELS[0], (4, 2, 3, 20, 24)))
    with al.DataLoader(clips, 4, transform=Torchvision(v2.AugMix())) as loader:
        (batch,) = trees.flatten(next(iter(loader)))[0]
    assert torch.equal(batch[:, 0], batch[:, 1])
    assert len(batch.unique(dim=0)) == 4


def test_fields_move_together_whatever_holds_them():
    @dataclasses.dataclass
    class Sample:
        image: object
        target: object
        name: str

    sample = Sample(PIXELS[0], annotations(), "a.jpg")
    for field in (None, ["target", "image"], ["image", "target/boxes"]):
        made = Torchvision(FLIP, field=field)(sample)
        assert (type(made), made.name) == (Sample, "a.jpg")
        assert np.array_equal(made.image, PIXELS[0, ..., ::-1])
        assert made.target["boxes"][0].tolist() == [9, 3, 22, 14]
        assert made.target["boxes"].canvas_size == (20, 24)


def test_a_field_may_become_several_but_a_list_must_come_back():
    crops, label = Torchvision(v2.FiveCrop(4))((PIXELS[0], 7))
    assert (len(crops), label) == (5, 7)
    with pytest.raises(OptionError, match="must return the fields"):
        Torchvision(lambda pair: pair[0], field=[0, 1])((PIXELS[0], 7))


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_a_transform_in_place_does_not_change_the_dataset(convert):
    image = convert(PIXELS[0])
    assert not np.array_equal(Torchvision(v2.RandomErasing(1, inplace=True))(image), PIXELS[0])
    assert np.array_equal(image, PIXELS[0])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("label", np.zeros((20, 24), "uint8")),
        ("instances", torch.zeros(2, 20, 24, dtype=torch.uint8)),
        ("masks", PIXELS[1]),
        ("corners", np.zeros((2, 4))),
        ("corners", [[1, 2, 3, 4]]),
        ("bbox", [1, 2, 3, 4]),
    ],
)
def test_an_unmarked_array_is_an_error(key, value):
    with pytest.raises(OptionTypeError, match=f'pass over field "{key}".*tv_tensors.Mask'):
        Torchvision(FLIP, field=None)({"image": PIXELS[0], key: value})


def test_labels_and_a_second_image_need_no_mark():
    sample = (PIXELS[0], PIXELS[1], np.arange(3), np.int64(2), "name")
    _, right, *labels = Torchvision(FLIP, field=None)(sample)
    assert np.array_equal(right, PIXELS[1, ..., ::-1])
    assert values(labels) == [[0, 1, 2], 2, "name"]
    caption = {"image": PIXELS[0], "attention_mask": np.ones(2)}
    assert Torchvision(FLIP, field=None)(caption)["attention_mask"].tolist() == [1, 1]
    mix = Torchvision(v2.CutMix(), field=["x", "y"])
    assert mix({"x": PIXELS[:4], "y": np.eye(4)})["y"].sum() == pytest.approx(4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Torchvision(FLIP)(PIXELS[0].transpose(1, 2, 0)), 'layout="CHW"'),
        (lambda: Torchvision(FLIP)((b"undecoded", 1)), "no image in field 0"),
        (lambda: Torchvision(FLIP, field="x")({"y": PIXELS[0]}), "has only field"),
        (lambda: Torchvision(FLIP, field=[0, 0])((PIXELS[0], 1)), "twice"),
        (lambda: Torchvision(FLIP, field=[]), "empty list"),
        (lambda: Torchvision(v2.CutMix())((PIXELS[:4], np.eye(4))), "images and its labels"),
        (lambda: Torchvision([FLIP]), "v2.Compose"),
        (lambda: Torchvision(v2.AugMix), "an instance"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(al.LoaderError, match=message):
        call()


OWN = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda x: x * random.random(), "Python's random"),
        (lambda x: x * np.random.rand(), "NumPy's global"),
        (lambda x: torch.nn.functional.dropout2d(x[None].repeat(9, 1, 1, 1)), r"dropout2d\(\)"),
        (lambda x: x * OWN.random(), "a generator or other state of its own"),
    ],
)
def test_a_draw_that_cannot_repeat_is_an_error_that_names_it(draw, message):
    with pytest.raises(OptionError, match=message):
        Torchvision(v2.Compose([FLOAT, v2.Lambda(draw)]))(PIXELS[0])


@pytest.mark.parametrize("kind", [transforms.RandomChoice, transforms.RandomOrder])
def test_the_draws_of_torchvisions_older_transforms_are_checked(kind):
    transform = Torchvision(kind([transforms.Pad(n, fill=n) for n in range(1, 9)]))
    with pytest.raises(OptionError, match="Python's random"):
        transform(PIXELS[0])


def test_a_draw_is_found_late_in_a_run_too():
    transform = Torchvision(lambda x: x * random.random() if x.any() else x)
    for _ in range(20):
        transform(np.zeros((3, 5, 5)))
    with pytest.raises(OptionError, match="Python's random"):
        transform(PIXELS[0])


def test_skip_does_not_hide_a_draw():
    transform = Torchvision(lambda x: x * OWN.random())
    with (
        al.DataLoader(IMAGES, 4, transform=transform, on_error=al.Skip(20)) as loader,
        warnings.catch_warnings(action="ignore"),
        pytest.raises(al.LoaderError, match="state of its own"),
    ):
        list(loader)


def test_draws_on_other_threads_and_from_our_generator_are_no_error():
    def noise(image):
        other = threading.Thread(target=lambda: (random.random(), np.random.rand(), torch.rand(1)))
        other.start()
        other.join()
        image = torch.rand_like(image, dtype=torch.float32) * al.rng().random()
        return image + torch.distributions.Gamma(2.0, 1.0).sample()

    assert Torchvision(noise)(PIXELS[0]).shape == (3, 20, 24)


def test_the_transform_has_one_thread_and_the_program_keeps_its_own():
    before, seen = torch.get_num_threads(), []
    torch.set_num_threads(2)
    try:
        assert Torchvision(lambda _: torch.get_num_threads())(PIXELS[0]) == 1
        later = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
        later.start()
        later.join()
        assert [torch.get_num_threads(), *seen] == [2, 2]
    finally:
        torch.set_num_threads(before)


@pytest.mark.filterwarnings("ignore:The transform `ToTensor:UserWarning")
@pytest.mark.parametrize("api", [transforms, v2])
def test_to_tensor_is_refused_where_it_would_not_scale(api):
    wrapped = Torchvision(api.Compose([api.CenterCrop((20, 24)), api.ToTensor()]))
    for image in (PIXELS[0], torch.from_numpy(PIXELS[0])):
        with pytest.raises(OptionError, match=r"Use v2.ToDtype\(torch.float32, scale=True\)"):
            wrapped((image, 1))
    converting = Torchvision(api.Compose([api.ToPILImage(), api.ToTensor()]))
    picture = v2.functional.to_pil_image(torch.from_numpy(PIXELS[0]))
    for scaled, _ in (wrapped((picture, 1)), converting((PIXELS[0], 1))):
        np.testing.assert_allclose(scaled, PIXELS[0] / 255, atol=1e-6)
