"""Building the kernels and the datasets' metadata. None of it needs a network or an account."""
