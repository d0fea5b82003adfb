"""Train a small torch network on a GPU, fed with `async for`.

python examples/train_gpu.py            scikit-learn's 8x8 digits
python examples/train_gpu.py FOLDER     MNIST or Fashion-MNIST

While the model works on one batch, the next is being copied and the one after is being read. The
images cross the bus as uint8, and become normalised bfloat16 on the GPU.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path

import torch
from train_digits import open_mnist, write_digits

import asyncloader as al


async def train(train_set, test_set, device, epochs):
    placed = {
        "batch_transform": al.transforms.Normalize(0.3, 0.35, dtype="bfloat16"),
        "device": device,
        "backend": "torch",
    }
    async with (
        al.DataLoader(train_set, 64, shuffle=True, **placed) as loader,
        al.DataLoader(test_set, 1000, **placed) as test_loader,
    ):
        torch.manual_seed(0)
        images, _ = await loader.peek()
        model = torch.nn.Sequential(
            torch.nn.Flatten(),
            torch.nn.Linear(images[0].numel(), 256),
            torch.nn.ReLU(),
            torch.nn.Linear(256, 10),
        ).to(images.device)
        optimizer = torch.optim.Adam(model.parameters(), 2e-3)
        in_bfloat16 = torch.autocast(images.device.type, torch.bfloat16)
        for epoch in range(epochs):
            started = time.perf_counter()
            async for images, labels in loader:
                with in_bfloat16:
                    loss = torch.nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            speed = len(train_set) / (time.perf_counter() - started)

            correct = 0
            async for images, labels in test_loader:
                with torch.no_grad(), in_bfloat16:
                    correct += (model(images).argmax(1) == labels).sum()
            accuracy = int(correct) / len(test_set)
            print(f"epoch {epoch + 1}  test accuracy {accuracy:.1%}  {speed:,.0f} samples/s")
        print(loader.stats())


def main():
    parser = argparse.ArgumentParser(description="Train a small torch network on a GPU.")
    parser.add_argument("folder", nargs="?", type=Path, help="MNIST or Fashion-MNIST")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.folder is None:
            write_digits(Path(scratch))
        datasets = open_mnist((options.folder or Path(scratch)).expanduser())
        try:
            asyncio.run(train(*datasets, options.device, options.epochs))
        except al.LoaderError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
