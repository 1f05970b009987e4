"""What makes a loader faster, and changes no batch."""
