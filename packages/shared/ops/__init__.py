"""What is known of torch's ops: `table` says it, and `correct` acts on it."""
