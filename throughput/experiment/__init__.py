"""From an experiment file or dict to the list of layouts to measure."""
