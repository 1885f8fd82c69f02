"""The page of `instep label`: a server on loopback, and plain HTML and JavaScript."""
