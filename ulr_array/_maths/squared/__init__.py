"""The reduced objective of the squared loss. `routes` is the way in."""
