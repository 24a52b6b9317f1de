"""The trainer: rows and masks, log-probs, the loss."""
