"""Text views of model values."""
