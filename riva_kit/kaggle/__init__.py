"""All that knows Kaggle: building kernels, their code, the dry run, and the account."""
