"""Finalizing a run: its held-out predictions, its fusion and its scores. `fit.finalize_run` is the entry point."""
