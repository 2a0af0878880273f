"""From files and arrays to the one matrix that all workers share."""
