"""A loaded model at work: requests in, results out."""
