"""What a task of an estimator does: it fits and scores candidates, with the work they share."""
