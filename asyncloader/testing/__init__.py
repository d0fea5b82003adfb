"""Contract checks for classes of your own. They need no test framework."""

from asyncloader.testing._dataset import check_dataset
from asyncloader.testing._resource import check_memory_resource

__all__ = ["check_dataset", "check_memory_resource"]
