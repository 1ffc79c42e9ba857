"""What users store: saved steps and tuning records. Every later release reads what an earlier one wrote."""
