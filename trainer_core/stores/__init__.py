"""Object storage. The rest of the core works on local folders, which this package keeps like a bucket's."""
