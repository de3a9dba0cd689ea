"""Run directories: training into one, fitting its fusion, predicting with it, and comparing several."""
