"""Real clients against a server that is killed again and again, with a bucket in trouble."""
