"""nvJPEG and the resizing kernel, on a real card."""

from tests.placement.cuda.decoding import *  # noqa: F403
