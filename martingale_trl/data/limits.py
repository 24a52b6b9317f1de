"""Limits on input, far above what real files need."""

MAX_ROW_CHARS = 32 * 2**20
"""Of one line of JSON Lines, CSV or TSV. 128,000 tokens with their log-probs take about 4 million."""

MAX_DOCUMENT_BYTES = 2**30
"""Of a file that is one JSON document, which must be held in memory whole."""

MAX_COLUMNS = 10_000

MAX_TITLE_LINES = 50
"""Above the header of a table."""

MAX_NESTING = 32
"""Levels of lists and objects inside one cell."""

ROW_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters"
NESTED_TOO_DEEP = f"values are nested deeper than the limit of {MAX_NESTING} levels; flatten or remove them"
