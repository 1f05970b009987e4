"""What a checkpoint is: its records, its saved forms, and the checks on the way back in. It runs no loader."""
