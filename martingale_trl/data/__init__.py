"""Record types, file readers and writers, question formats and probability parsing."""
