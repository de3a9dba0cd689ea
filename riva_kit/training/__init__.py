"""Training infrastructure for every kind of model: the job, the clock, checkpoints, the loop and augmentation."""

# Holds the tensors that are identical in all folds of a model. It is defined here so that it imports without torch.
SHARED_WEIGHTS_FILE = "shared.safetensors"
