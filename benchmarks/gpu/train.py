"""Training a ResNet-50 in bfloat16 from a cold file, beside one batch that stays on the card."""

import asyncio
import statistics
import sys
from time import perf_counter

import numpy as np
import torch

import asyncloader as al

from .card import QUICK
from .epochs import check, image_file, make_cold
from .resnet import resnet50
from .timeline import Timeline, summary

_CLASSES = 1000
_WARM_UP_STEPS = 3


def training_step(card):
    """A function of images and their numbers, which only queues work on the GPU."""
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    device, layout = card.torch_device, torch.channels_last
    model = resnet50(card.sizes.model_width, _CLASSES).to(device, memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def step(images, numbers):
        with torch.autocast(device, torch.bfloat16):
            scores = model(images.contiguous(memory_format=layout))
            loss = torch.nn.functional.cross_entropy(scores, numbers % _CLASSES)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


async def epoch(card, batches, step):
    """Seconds until the first batch and from then on, and the numbers of the images."""
    card.runtime.deviceSynchronize()
    began, first, seen = perf_counter(), None, []
    async for batch in batches:
        first = first or perf_counter()
        loss = step(**batch)
        seen.append(batch["numbers"].clone())
    card.runtime.deviceSynchronize()
    ended = perf_counter()
    if not loss.isfinite():
        sys.exit(f"The loss is {loss}.")
    return first - began, ended - first, torch.cat(seen).cpu().numpy()


async def repeated(batch, times):
    for _ in range(times):
        yield batch


def train(card):
    if card.simulated:  # the model runs on the CPU
        card.sizes = QUICK
    asyncio.run(_train(card))


async def _train(card):
    sizes, steps = card.sizes, card.sizes.cold_batches
    count, path = steps * sizes.batch, card.options.cache / "labelled.npz"
    np.savez(path, images=np.load(image_file(card, steps), "r"), numbers=np.arange(count))
    dataset, step = al.datasets.NpyDataset(path), training_step(card)
    loader = al.DataLoader(
        dataset,
        sizes.batch,
        shuffle=True,
        batch_transform=al.transforms.Normalize(0.45, 0.22, dtype="bfloat16"),
        device="cuda",
        backend="torch",
    )
    async with loader:
        kept = await loader.peek()
        await epoch(card, repeated(kept, _WARM_UP_STEPS), step)
        fed, resident, warm = [], [], None
        for _ in range(min(2, sizes.rounds)):
            resident.append(await epoch(card, repeated(kept, steps), step))
            dataset.release()  # mapped pages would stay in memory
            warm = warm or make_cold(path)
            fed.append(await epoch(card, loader, step))
            check("asyncloader", fed[-1][2], count)
        print(
            f"{steps} steps on batches of {sizes.batch}, normalised on the GPU. The rate counts "
            "from the arrival of the first batch.\n"
        )
        if warm:
            print(f"**The file was NOT cold:** {warm}.\n")
        _print_rates(card, count, fed, resident, judged=not (warm or card.simulated))
        if card.options.stats:
            print(f"```\n{loader.stats()}\n```\n")

        timeline, trace = Timeline(card), card.options.out / "timeline.json"

        def timed_step(**batch):
            with timeline.on_gpu("model", 0):  # torch's default stream
                return step(**batch)

        dataset.release()
        make_cold(path)
        with timeline.recording(loader, trace):
            await epoch(card, loader, timed_step)
    print(f"One more epoch is in `{trace}`, which <https://ui.perfetto.dev> opens.\n")
    card.table(["span", "count", "mean ms", "during the model's kernels"], summary(trace))


def _print_rates(card, count, fed, resident, *, judged):
    rows, seconds = [], []
    for name, epochs in {"asyncloader": fed, "one batch kept on the card": resident}.items():
        first, rest = (statistics.median(each[column] for each in epochs) for column in (0, 1))
        rows.append([name, f"{count / rest:,.0f}", f"{first * 1e3:,.0f}"])
        seconds.append(rest)
    card.table(["contestant", "images a second", "ms to the first batch"], rows)
    share = seconds[1] / seconds[0]
    card.targets([("0.97 of the rate with one batch", share, share >= 0.97)], judged=judged)
