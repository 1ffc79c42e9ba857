"""The strategies for reductions and scans: over rows, channels, ragged rows and small windows."""
