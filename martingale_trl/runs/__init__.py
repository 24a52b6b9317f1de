"""Jobs that chain several stages in one folder."""
