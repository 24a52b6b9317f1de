"""The work that a run hands to child processes."""
