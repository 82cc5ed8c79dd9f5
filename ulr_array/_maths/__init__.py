"""The mathematics: pure functions, written once against the Array API."""
