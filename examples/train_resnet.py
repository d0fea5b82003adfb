"""Train and evaluate a ResNet on folders of images, with torchvision's ImageNet recipe.

    python examples/train_resnet.py photos/ resnet.pt

The folder holds `train` and `val`, each with a folder for each class. If it holds the class folders
themselves, every tenth image is kept for evaluation. Run it again to go on from the checkpoint.
"""

import argparse
import math
import os
import sys
from pathlib import Path

import torch
import torchvision
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2

import asyncloader as al

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARM_UP_EPOCHS = 5


def open_folders(root, size):
    """The training set, the evaluation set and the number of classes."""
    is_split = (root / "train").is_dir() and (root / "val").is_dir()
    train_root, val_root = (root / "train", root / "val") if is_split else (root, root)
    smaller = round(size * 176 / 224)  # random crops enlarge objects, and this makes up for it
    train = al.datasets.ImageFolder(train_root, (smaller, smaller), "random", icc=False)
    val = al.datasets.ImageFolder(val_root, (size, size), "center", crop_pct=224 / 232, icc=False)
    classes = train.classes
    if classes != val.classes:
        sys.exit(f"Only one of train and val has {sorted({*classes} ^ {*val.classes})}.")
    if len(classes) < 2:
        sys.exit(f"{str(train_root)!r} needs a folder of images for each of two or more classes.")
    if not is_split:
        kept = [index for index in range(len(train)) if index % 10]
        train, val = al.datasets.Subset(train, kept), val[::10]
    return train, val, len(classes)


def training_loader(dataset, classes, batch_size):
    augment = v2.Compose(
        [
            v2.RandomHorizontalFlip(),
            v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
            v2.RandomErasing(0.1),
        ]
    )
    mixers = [v2.MixUp(alpha=0.2, num_classes=classes), v2.CutMix(num_classes=classes)]
    return al.DataLoader(
        dataset,
        min(batch_size, len(dataset)),
        shuffle=True,
        seed=0,
        drop_last=True,  # batch normalisation cannot learn from a last batch of one
        transform=al.transforms.Torchvision(augment),
        batch_transform=al.transforms.Torchvision(v2.RandomChoice(mixers), field=[0, 1]),
        device=DEVICE,
    )


def sgd(model):
    """Weight decay leaves out the biases and the normalisation layers."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 2e-5},
        {"params": [p for p in model.parameters() if p.ndim <= 1]},
    ]
    return torch.optim.SGD(groups, momentum=0.9)


def learning_rate(loader, epochs):
    """A linear warm-up and then a cosine, from the loader's position, so it has no state."""
    epoch, step = loader.position
    now, warm_up = epoch + step / len(loader), min(WARM_UP_EPOCHS, epochs / 5)
    peak = 0.5 * loader.batch_size / 1024
    if now < warm_up:
        return peak * (0.01 + 0.99 * now / warm_up)
    return peak * (1 + math.cos(math.pi * (now - warm_up) / (epochs - warm_up))) / 2


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    correct, loss, count = 0, 0.0, len(loader.dataset)
    for images, labels in loader:
        scores = model(images)
        correct += int((scores.argmax(1) == labels).sum())
        loss += float(cross_entropy(scores, labels, reduction="sum"))
    model.train()
    return f"{correct} of {count} right ({correct / count:.1%}), loss {loss / count:.6f}"


def save(parts, path):
    """A kill at any moment leaves either the old checkpoint or the new one, whole."""
    draft = path.with_name(path.name + ".draft")
    with draft.open("wb") as file:
        torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def train(options):
    train_set, val_set, classes = open_folders(options.folder, options.size)
    print(f"{classes} classes: {len(train_set):,} images to train on, {len(val_set):,} to evaluate")
    torch.manual_seed(0)
    model = torchvision.models.get_model(options.model, num_classes=classes).to(DEVICE)
    optimiser = sgd(model)
    normalize = al.transforms.Normalize(MEAN, STD)
    with (
        training_loader(train_set, classes, options.batch_size) as loader,
        al.DataLoader(
            val_set, options.batch_size, batch_transform=normalize, backend="torch", device=DEVICE
        ) as val_loader,
    ):
        parts = {"model": model, "optimiser": optimiser, "loader": loader}
        if options.checkpoint.exists():
            checkpoint = torch.load(options.checkpoint, map_location="cpu", weights_only=True)
            for name, part in parts.items():
                part.load_state_dict(checkpoint[name])
            print("resumed at epoch {}, step {}".format(*loader.position))

        for epoch in range(loader.position[0], options.epochs):
            for images, labels in loader:
                for group in optimiser.param_groups:
                    group["lr"] = learning_rate(loader, options.epochs)
                optimiser.zero_grad()
                cross_entropy(model(images), labels, label_smoothing=0.1).backward()
                optimiser.step()
                # The step count is 0 after an epoch's last batch, so that is saved too.
                if loader.position[1] % options.save_every == 0:
                    save(parts, options.checkpoint)
            print(f"epoch {epoch}: {evaluate(model, val_loader)}", flush=True)
        print(f"result: {evaluate(model, val_loader)}")


def main():
    parser = argparse.ArgumentParser(description="Train a ResNet on folders of images.")
    parser.add_argument("folder", type=Path, help="with train and val, or with the classes")
    parser.add_argument("checkpoint", type=Path, help="a file to save to and resume from")
    models = torchvision.models.list_models(torchvision.models, include="resnet*")
    parser.add_argument("--model", default="resnet50", choices=models)
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--size", type=int, default=224, help="of the images in evaluation")
    parser.add_argument("--save-every", type=int, default=1000, metavar="STEPS")
    options = parser.parse_args()
    for name, least in {"epochs": 1, "batch_size": 2, "size": 1, "save_every": 1}.items():
        if getattr(options, name) < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    if not options.checkpoint.parent.is_dir():
        parser.error(f"{str(options.checkpoint.parent)!r} is not a folder")
    try:
        train(options)
    except al.LoaderError as error:
        sys.exit("\n".join([str(error), *getattr(error, "__notes__", ())]))


if __name__ == "__main__":
    main()
