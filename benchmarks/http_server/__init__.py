"""The example server over HTTP, beside itself unbatched and beside LitServe."""

UNBATCHED = "unbatched"
LITSERVE = "litserve"
DEADLINE = 0.5  # seconds, within which an answer is on time
