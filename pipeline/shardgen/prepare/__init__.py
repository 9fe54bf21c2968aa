"""From a request to tokens and pixels."""
