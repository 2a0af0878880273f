"""`optimize`: an Optuna study that stays in the caller, with its objective on workers."""
