"""The strategies for loops that are serial as they stand."""
