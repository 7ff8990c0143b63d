"""What a coordinator knows of how its runs are going, for `status` and the metrics."""
