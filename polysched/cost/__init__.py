"""What alternatives cost, roughly: enough for `auto` to put them in order. Nothing here takes a step."""
