"""Every figure and verdict, as a pure function of a run's raw records."""
