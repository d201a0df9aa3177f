"""The autograd node behind every op, and how it is batched and differentiated again."""
