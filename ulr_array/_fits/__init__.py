"""What the front doors for second-order fits share: results, progress and plots."""
