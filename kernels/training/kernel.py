"""Trains this kernel's models, and writes their weights to its output."""

if __name__ == "__main__":
    from riva_kit.utils.process import configure_process

    configure_process()  # before torch is imported
    from riva_kit.kaggle.kernel.training import run_training_kernel

    run_training_kernel("KERNEL")
