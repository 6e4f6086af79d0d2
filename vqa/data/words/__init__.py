"""Words and answers as arrays: vocabularies, and readers of pretrained word files."""
