"""`riva import`. Start at pipeline.py, which calls formats.py to select the module that parses each format."""
