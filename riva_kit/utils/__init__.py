"""Files, output paths, processes, concurrency, timing and progress bars."""
