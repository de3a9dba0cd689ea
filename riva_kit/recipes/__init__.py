"""Recipes: TOML files that specify which models are trained and how their predictions are fused."""
