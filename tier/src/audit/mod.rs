//! Checks a bucket without writing to it.
