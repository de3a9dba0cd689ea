"""Inference: test-time augmentation, tiling, whole slides, and the estimation and correction of scale and stain."""
