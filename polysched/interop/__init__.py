"""Adapters to other systems. Each imports its system, and of polysched only the public names."""
