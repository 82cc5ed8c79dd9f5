"""The mathematics, written once against the Array API. Begin with `ridge`."""
