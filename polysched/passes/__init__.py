"""The steps, one to a file, and the verifier that each passes."""
