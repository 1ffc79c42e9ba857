"""A safe, typed face on islpy."""
