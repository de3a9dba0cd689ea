"""The data set description, the core types, and readers and writers for images, annotations and submissions."""
