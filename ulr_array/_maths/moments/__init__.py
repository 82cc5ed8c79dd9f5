"""Centred statistics of features and targets: all that the squared loss needs of the rows."""
