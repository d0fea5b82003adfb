"""Clips of frames from encoded video, on PyAV."""
