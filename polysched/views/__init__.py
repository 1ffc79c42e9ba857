"""Text, HTML and pictures of model values."""
