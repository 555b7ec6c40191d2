"""Length buckets, lanes and the scheduler. Pure: `now` goes in, batches come out."""
