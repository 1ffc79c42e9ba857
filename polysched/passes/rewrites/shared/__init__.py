"""What several rewriting steps use."""
