"""The run directory: typed manifests, signatures, the model store, and migrations of old formats."""
