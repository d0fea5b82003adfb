"""Runs steps on jobs. It knows no dataset, sampler or device."""
