"""The strategies for products, for factorisations, and for sums over all pairs."""
