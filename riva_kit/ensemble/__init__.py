"""Matching, fusion and calibration: arrays and tables in, arrays and tables out."""
