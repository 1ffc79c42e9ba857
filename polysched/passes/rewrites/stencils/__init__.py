"""What `overlap` and `tile_time` share: statements as sweeps over a grid, and tiles that compute a chain of them."""
