"""Variable projection for many small curves at once."""
