"""Before a run starts: starter files, checks and estimates."""
