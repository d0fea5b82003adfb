"""The loops that gather, cast and normalise arrays on the CPU."""
