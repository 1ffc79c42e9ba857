"""What a trace is made of: the record, its values and their types, and what is known of the sizes."""
