"""Object storage. The rest of the core works on local folders, which this package syncs with a bucket."""
