"""From a config to a finished run: planning, building, launching, training and resuming."""
