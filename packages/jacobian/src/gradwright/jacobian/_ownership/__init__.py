"""Finding out which objective each sample or token belongs to."""
