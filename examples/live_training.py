"""Train a policy on rollouts from a live queue, while the same loop answers a health check.

python examples/live_training.py

It prints the address of the health check. The game: see a few numbers, and pick the largest.
"""

import argparse
import asyncio
import contextlib
import json
import sys

import numpy as np

import asyncloader as al

ACTIONS = 4
ACTORS = 32
BATCH_SIZE = 64


class Policy:
    """A linear softmax policy, trained by REINFORCE."""

    def __init__(self):
        self.weights = np.zeros((ACTIONS, ACTIONS), np.float32)

    def chances(self, observations):
        scores = observations @ self.weights
        odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return odds / odds.sum(axis=-1, keepdims=True)

    def learn(self, batch):
        observations, rewards = batch["observation"], batch["reward"]
        slopes = np.eye(ACTIONS)[batch["action"]] - self.chances(observations)
        gradient = observations.T @ (slopes * (rewards - rewards.mean())[:, None])
        # A new array, because the actors read the weights meanwhile.
        self.weights = self.weights + 2 * gradient / BATCH_SIZE


async def act(policy, queue, seed):
    """Play for ever. A full queue holds the actor up, so rollouts never grow very stale."""
    rng = np.random.default_rng(seed)
    while True:
        observation = rng.standard_normal(ACTIONS)
        action = rng.choice(ACTIONS, p=policy.chances(observation))
        await asyncio.sleep(rng.exponential(0.005))  # a remote environment's answer
        reward = float(action == observation.argmax())
        await queue.put({"observation": observation, "action": action, "reward": reward})


async def rollouts(queue):
    while True:
        yield await queue.get()


async def serve_health(status, port):
    """Answer any HTTP request on loopback with `status` as JSON."""

    async def answer(reader, writer):
        gone = (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError)
        with contextlib.closing(writer), contextlib.suppress(*gone):
            await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 5)
            writer.write(b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n")
            writer.write(json.dumps(status).encode() + b"\n")
            await writer.drain()

    try:
        return await asyncio.start_server(answer, "127.0.0.1", port)
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot listen on port {port}: {error}")


async def train(policy, steps, port):
    queue = asyncio.Queue(BATCH_SIZE)
    status = {"steps": 0, "rollouts": 0, "reward": 1 / ACTIONS}
    async with (
        await serve_health(status, port) as server,
        asyncio.TaskGroup() as group,
        contextlib.aclosing(rollouts(queue)) as source,
        al.Pipeline(source).batch(BATCH_SIZE, max_delay=0.02).to(dtype="float32") as batches,
    ):
        print(f"health check: http://127.0.0.1:{server.sockets[0].getsockname()[1]}/", flush=True)
        actors = [group.create_task(act(policy, queue, seed)) for seed in range(ACTORS)]
        async for batch in batches:
            await asyncio.to_thread(policy.learn, batch)  # off the loop, which goes on answering
            status["steps"] += 1
            status["rollouts"] += len(batch["reward"])
            status["reward"] += 0.05 * (float(batch["reward"].mean()) - status["reward"])
            if status["steps"] % 50 == 0 or status["steps"] == steps:
                print(f"step {status['steps']:4}  reward {status['reward']:.2f}", flush=True)
            if status["steps"] == steps:
                break
        for actor in actors:
            actor.cancel()


def main():
    parser = argparse.ArgumentParser(description="Train on rollouts from a live queue.")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--port", type=int, default=0, help="of the health check; 0 is any")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, not {options.steps}")
    try:
        asyncio.run(train(Policy(), options.steps, options.port))
    except KeyboardInterrupt:
        sys.exit("Interrupted.")


if __name__ == "__main__":
    main()
