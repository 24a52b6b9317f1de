"""Where a run's results go: its report, the Hub and Weights & Biases."""
