"""The metric, its bootstrap intervals, fitted blends, and the thresholds that select nuclei for review."""
