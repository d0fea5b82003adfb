"""Programs that stop, save a checkpoint and go on in a new loader, against an unbroken run."""

import io
import json
import random

import numpy as np
import torch

from asyncloader.errors import StateError
from tests.torch.differential.programs import Chooser, random_program
from tests.torch.differential.running import END, Run, assert_same, execute

EPOCHS = 3


def resumable_program(seed):
    """A random program, less what a state cannot hold. Its moves are not used."""
    program = random_program(seed, doubtful=False)
    program.moves = ()
    program.options.pop("in_order", None)
    program.tells_calls = False  # the dataset does not save its counter
    if program.worker_init == "failing":
        program.worker_init = None
    if program.sampler == "failing":
        program.sampler = "list"
    if program.dataset == "endless_stream":
        program.dataset = "stream"
    return program


def may_be_refused(program):
    """No replay is exact if the source raised, or if its draws lay between those of other code."""
    in_process_stream = program.is_stream and not program.workers
    unrepeatable = bool(program.sample_draws or program.bad_samples)
    shared = {"loop", "sampler"} <= set(program.generator_users)
    drawing = ["drawing", "longer", "replacement"] if shared else ["drawing"]
    if program.dataset == "stateful_stream" and program.bad_samples:
        return True  # its state does not say that an error ended its generator
    return program.sampler in drawing or (in_process_stream and unrepeatable)


def through_json(state):
    return json.loads(json.dumps(state))


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


async def restart(run, choose):
    """What a new process would have after loading a checkpoint of `run`."""
    state = choose.choice([through_json, through_torch])(run.loader.state_dict())
    saved = run.generator_states()
    run.iterators.clear()
    run.loader = None
    new = Run(run.program, run.loader_class, run.asynchronous, seed=choose.randrange(2**32))
    new.trace, new.held = run.trace, run.held
    new.build()
    new.model.load_state_dict(run.model.state_dict())
    new.loader.load_state_dict(state)
    random.setstate(saved["random"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(torch.from_numpy(saved["torch"]))
    if {"loop", "sampler"} & set(run.program.generator_users):
        # A generator that the loader alone was given is the loader's to restore.
        new.generator.set_state(torch.from_numpy(saved["generator"]))
    return new


async def train(run, stops=(), sizes=(), choose=None):
    """Run the epochs, restarting at each (epoch, steps taken) in `stops`.

    With no steps taken, the stop comes between two loops. With all of an epoch's steps, which
    `sizes` gives, the next loop is the next epoch. Returns each epoch's number of steps.
    """
    run.build()
    counts = []
    for epoch in range(EPOCHS):
        if (epoch, 0) in stops:
            run = await restart(run, choose)
        await run.set_epoch(epoch)
        await run.start("a")
        counts.append(0)
        while await run.step("a"):
            counts[-1] += 1
            if (epoch, counts[-1]) in stops:
                run = await restart(run, choose)
                if counts[-1] == sizes[epoch]:
                    run.trace.append((END,))
                    break
                await run.set_epoch(epoch)
                await run.start("a")
            elif choose and choose.chance(0.2):
                run.loader.state_dict()  # taking a state must change nothing
    run.note_generators()
    run.close()
    return counts


def check_resume(program, loader_class, asynchronous=False):
    unbroken = Run(program, torch.utils.data.DataLoader)
    try:
        counts, _ = execute(train(unbroken), False)
    except ValueError:
        assert program.length == 0  # some samplers refuse an empty dataset
        return
    choose = Chooser(program.seed)
    places = [(epoch, step) for epoch, count in enumerate(counts) for step in range(max(count, 1))]
    stops = choose.sample(places, choose.randint(1, 3))
    if choose.chance(0.4) and not any(entry[:1] == ("error",) for entry in unbroken.trace[:-3]):
        epoch = choose.randrange(EPOCHS - 1)
        stops.append((epoch, choose.choice([0, counts[epoch]])))
    broken = Run(program, loader_class, asynchronous)
    try:
        execute(train(broken, stops, counts, choose), asynchronous)
    except StateError:
        if not may_be_refused(program):
            raise
        del unbroken.trace[len(broken.trace) :]
    assert_same(f"{program}, stopped at {stops} of {counts}", unbroken.trace, broken.trace)
