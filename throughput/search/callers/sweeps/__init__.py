"""`sweep`: a search from an experiment, whose results go to a run folder."""
