"""The reduced objective of the squared loss. `solve` is the way in."""
