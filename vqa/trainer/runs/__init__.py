"""Run folders, and the models that they name."""
