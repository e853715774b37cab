"""A corpus of many `.bin`/`.idx` shards, on a disk or in a bucket, of which only the parts that are needed are read."""
