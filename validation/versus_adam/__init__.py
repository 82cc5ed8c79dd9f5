"""The default head against tuned Adam."""
