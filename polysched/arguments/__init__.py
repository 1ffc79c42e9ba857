"""What can be known of the Python values that a caller passes: where their elements lie, and whether they changed."""
