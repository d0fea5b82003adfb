"""Running the `finally` blocks of a generator that we made. One that the user passed is theirs."""

import inspect
import logging
from typing import Any


def close(iterator: Any, source: Any) -> None:
    if inspect.isgenerator(iterator) and iterator is not source:
        try:
            iterator.close()
        except Exception as error:
            report(error)


async def aclose(iterator: Any, source: Any) -> BaseException | None:
    """Returns what its clean-up raised."""
    if inspect.isasyncgen(iterator) and iterator is not source:
        try:
            await iterator.aclose()
        except BaseExceptionGroup as group:  # a task group wraps the GeneratorExit too
            return group.split(GeneratorExit)[1]
        except Exception as error:
            return error
    return None


def report(error: BaseException) -> None:
    logging.getLogger("asyncloader").error("Closing an iterator failed.", exc_info=error)
