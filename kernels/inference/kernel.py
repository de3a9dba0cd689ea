"""Fuses the trained models, scores them on held-out fields, and writes submission.csv."""

if __name__ == "__main__":
    from riva_kit.utils.process import configure_process

    configure_process()  # before torch is imported
    from riva_kit.kaggle.kernel.inference import run_inference_kernel

    run_inference_kernel()
