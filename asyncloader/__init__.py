"""Feed models with `async for`."""
