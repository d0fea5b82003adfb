"""Reports, timelines and tuning, all from the engine's counters."""
