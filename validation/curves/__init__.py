"""`fit_separable` on NIST's problems, beside its peers, and under simulation."""
