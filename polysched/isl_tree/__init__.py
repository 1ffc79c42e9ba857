"""Our schedule tree to and from isl's, and the cursor over isl's."""
