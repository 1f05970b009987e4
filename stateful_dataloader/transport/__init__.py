"""Moves objects between processes and onto devices. It knows nothing of loaders."""
