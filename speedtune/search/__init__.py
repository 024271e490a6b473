"""From a probe to a confirmed winner."""
