"""Training a run. `pipeline.train_run` shows a training from top to bottom."""
