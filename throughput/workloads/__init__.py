"""The kinds of work that can be measured. Each trains one model at a time, when told to."""
