"""The damped Gauss–Newton step on the reduced objective."""
