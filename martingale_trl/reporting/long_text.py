"""Text that is too long for a page."""


def shortened(text: str, limit: int) -> str:
    """Keeps both ends, which is where the prior and the answer are."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [… {len(text) - limit:,} characters left out …] {text[-limit // 2 :]}"
