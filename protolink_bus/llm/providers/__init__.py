"""One adapter for each wire API. None imports its SDK before its first call."""
