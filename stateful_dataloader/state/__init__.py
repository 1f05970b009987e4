"""What a state is: its records, its saved form and its deltas. It knows nothing of loaders."""
