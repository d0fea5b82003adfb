"""Waking tasks across threads."""

import asyncio
import queue
import threading

from asyncloader._engine.wakeup import Wakeup, wake


async def test_a_wakeup_before_the_wait_is_kept_once():
    wakeup, loop = Wakeup(), asyncio.get_running_loop()
    wakeup.wake()
    wakeup.wake()
    await wakeup.wait(loop)
    second = asyncio.create_task(wakeup.wait(loop))
    for _ in range(5):
        await asyncio.sleep(0)
    assert not second.done()
    wakeup.wake()
    await second


async def test_no_wakeup_from_another_thread_is_lost():
    wakeup, loop, requests, answers = Wakeup(), asyncio.get_running_loop(), queue.SimpleQueue(), []

    def answer():
        for number in iter(requests.get, None):
            answers.append(number)
            wakeup.wake()

    thread = threading.Thread(target=answer)
    thread.start()
    try:
        async with asyncio.timeout(20):
            for number in range(1000):
                requests.put(number)
                while len(answers) <= number:
                    await wakeup.wait(loop)
    finally:
        requests.put(None)
        thread.join()
    assert answers == list(range(1000))


def test_waking_a_task_of_a_closed_loop_does_nothing():
    loop = asyncio.new_event_loop()
    future = loop.create_future()
    loop.close()
    wake(future)
    assert not future.done()
