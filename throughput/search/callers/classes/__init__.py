"""`GridSearchCV` and `RandomizedSearchCV`, which take over the fits of scikit-learn's own."""
