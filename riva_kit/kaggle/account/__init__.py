"""Everything that talks to Kaggle with the user's credentials."""
