"""The code that a kernel runs, on Kaggle and in a dry run. Every check that can fail quickly comes first."""
