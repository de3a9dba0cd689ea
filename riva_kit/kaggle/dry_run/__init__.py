"""Running built kernels on this machine, as Kaggle would."""
