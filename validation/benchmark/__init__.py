"""The public calls, timed beside what a careful user would write."""
